"""Names that the operator, the webhook, the node agent and the chart share."""

from typing import Any

# A Kubernetes object, or part of one, as its JSON.
Object = dict[str, Any]

GROUP = "weightcache.io"
VERSION = "v1alpha1"
KIND = "WeightCache"
PLURAL = "weightcaches"

# Users put this on engine pods.
CACHE_LABEL = f"{GROUP}/cache"
READINESS_GATE = f"{GROUP}/ready"
SCHEDULING_GATE = f"{GROUP}/binding"

ROLE_LABEL = f"{GROUP}/role"
DAEMON_ROLE = "daemon"
ENGINE_ROLE = "engine"
SOCKETS_ROLE = "sockets"
SEED_ROLE = "seed"
# On what the operator makes for a cache. Not CACHE_LABEL, or a selector for engines would match daemons.
OWNER_LABEL = f"{GROUP}/owner"
OWNER_NAMESPACE_LABEL = f"{GROUP}/owner-namespace"

REPLICA_ANNOTATION = f"{GROUP}/replica"
DAEMON_UID_ANNOTATION = f"{GROUP}/daemon-uid"
GPUS_ANNOTATION = f"{GROUP}/gpus"
PEERS_ANNOTATION = f"{GROUP}/seed-from"
WIRING_ANNOTATION = f"{GROUP}/wiring"
SPEC_HASH_ANNOTATION = f"{GROUP}/spec-hash"

GPU_RESOURCE = "nvidia.com/gpu"
GPU_TOLERATION = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
HOSTNAME_LABEL = "kubernetes.io/hostname"
STATUS_PORT = 7480
HTTP_PORT = 7481
