"""Names that the operator, the webhook, the node agent and the chart share."""

from collections.abc import Mapping
from typing import Any

# A Kubernetes object, or part of one, as its JSON.
Object = dict[str, Any]
# The same, or a typed part from `core`, for code that only reads it.
ReadOnly = Mapping[str, Any]

GROUP = "weightcache.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "WeightCache"
PLURAL = "weightcaches"
# What an object may be called.
NAME_FORM = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"

# Users put this on engine pods.
CACHE_LABEL = f"{GROUP}/cache"
CONTAINERS_ANNOTATION = f"{GROUP}/containers"
DOWNLOAD_ANNOTATION = f"{GROUP}/download"
LAUNCH_ANNOTATION = f"{GROUP}/launch"
RUN_ANNOTATION = f"{GROUP}/run"
PRELOAD_ANNOTATION = f"{GROUP}/preload"
# As the label's value, it asks for a cache that follows the pod's workload.
AUTO_CACHE = "auto"

# LeaderWorkerSet puts these on the pods of an engine that spans nodes.
_LWS = "leaderworkerset.sigs.k8s.io"
SET_LABEL = f"{_LWS}/name"
WORKER_LABEL = f"{_LWS}/worker-index"
GROUP_KEY_LABEL = f"{_LWS}/group-key"
SET_REVISION_LABEL = f"{_LWS}/template-revision-hash"
LEADER_NAME_ANNOTATION = f"{_LWS}/leader-name"
SET_SIZE_ANNOTATION = f"{_LWS}/size"

READINESS_GATE = f"{GROUP}/ready"
SCHEDULING_GATE = f"{GROUP}/binding"

ROLE_LABEL = f"{GROUP}/role"
DAEMON_ROLE = "daemon"
ENGINE_ROLE = "engine"
SCOUT_ROLE = "scout"
SOCKETS_ROLE = "sockets"
TLS_ROLE = "tls"
GPUS_ROLE = "gpus"
# On what the operator makes for a cache. Not CACHE_LABEL, or a selector for engines would match daemons.
# Also on an engine pod whose CACHE_LABEL is `auto`, which must stay as its workload's selector has it.
OWNER_LABEL = f"{GROUP}/owner"
OWNER_NAMESPACE_LABEL = f"{GROUP}/owner-namespace"
# On a daemon pod with engines, for its disruption budget to select.
GUARD_LABEL = f"{GROUP}/guarded"

# The name of a replica's folder in the socket volume.
REPLICA_ANNOTATION = f"{GROUP}/replica"
DAEMON_UID_ANNOTATION = f"{GROUP}/daemon-uid"
GPUS_ANNOTATION = f"{GROUP}/gpus"
ACCESS_ANNOTATION = f"{GROUP}/gpu-access"
NAMING_ANNOTATION = f"{GROUP}/gpu-naming"
PEERS_ANNOTATION = f"{GROUP}/seed-from"
WIRING_ANNOTATION = f"{GROUP}/wiring"
SPEC_HASH_ANNOTATION = f"{GROUP}/spec-hash"
# On a pod with a keeper: a digest of the fields of its spec that an engine's own command may repeat.
SERVES_ANNOTATION = f"{GROUP}/serves"
# What admission took from an engine pod or replaced in it, a line each.
CHANGES_ANNOTATION = f"{GROUP}/changes"
# On a workload's template to restart it, and on the pods for whose sake that was done.
RESTART_ANNOTATION = f"{GROUP}/restarted-for"
MOVING_ANNOTATION = f"{GROUP}/moving-to"
# On a daemon pod: which of its labels and annotations are the podTemplate's.
TAGS_ANNOTATION = f"{GROUP}/template-keys"
# On a daemon pod that was made beyond spec.replicas.
EXTRA_ANNOTATION = f"{GROUP}/extra"
# On a daemon pod: a template whose pod did not fit on the node beside its predecessor.
CROWDED_ANNOTATION = f"{GROUP}/too-small-for"
# If that pod did start there: the reason and the message of its failure.
CAUSE_ANNOTATION = f"{GROUP}/failed-with"
# On a daemon pod: the UID of the scout that it has followed to its node.
SCOUT_ANNOTATION = f"{GROUP}/scouted-by"
# On a bound engine pod: the node that its own nodeSelector named, before binding named one.
PINNED_ANNOTATION = f"{GROUP}/pinned-to"
# On a daemon pod that follows a target: two digests of what an engine pod asked for.
WEIGHTS_ANNOTATION = f"{GROUP}/weights"
ASKED_ANNOTATION = f"{GROUP}/asked"
# On a daemon pod that claims its GPUs as its target's pod did.
OWN_CLAIM_ANNOTATION = f"{GROUP}/own-claim"
# On the engine pods and the daemon pods of vLLM and SGLang.
ENGINE_ANNOTATION = f"{GROUP}/engine"
# On the daemon pods of a replica that spans nodes. The annotations are on all but the first.
GROUP_LABEL = f"{GROUP}/group"
LEADER_ANNOTATION = f"{GROUP}/leader"
NODE_RANK_ANNOTATION = f"{GROUP}/node-rank"

# Of the containers and volumes that are added to a pod.
OUR_PREFIX = "weightcache-"
# The keeper's container, in a daemon pod and in an engine pod.
KEEPER_CONTAINER = "keeper"
SIDECAR_CONTAINER = f"{OUR_PREFIX}keeper"

GPU_RESOURCE = "nvidia.com/gpu"
GPU_TOLERATION = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
HOSTNAME_LABEL = "kubernetes.io/hostname"
STATUS_PORT = 7480
HTTP_PORT = 7481
PROBE_PORT = 7482
STARTED_PORT = 7470  # and up, for each engine in a pod
HEALTH_PORT = 8080
