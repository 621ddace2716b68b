"""A replica's daemon pod."""

from datetime import datetime

from weightcache.protocol.services import LIVENESS, READINESS
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs import gpus, keeper, packages, sockets
from weightcache_operator.specs.ownership import owned_metadata
from weightcache_operator.specs.parts import UNPRIVILEGED_UID
from weightcache_operator.specs.wiring import Wiring, spec_hash

# No longer, as the deletion of a namespace can sleep for half of its pods' grace period.
_DRAIN_SECONDS = 600
_PASSED_ON = {"node_selector", "affinity", "tolerations", "priority_class_name", "service_account_name"}


def daemon_pod(
    cache: WeightCache, index: int, wiring: Wiring, operator_image: str, now: datetime, peers: str = ""
) -> Object:
    name, spec, template = cache.metadata.name, cache.spec, cache.spec.pod_template
    metadata = owned_metadata(cache, f"{name}-daemon-{index}", names.DAEMON_ROLE)
    spread = {
        "maxSkew": 1,
        "topologyKey": names.HOSTNAME_LABEL,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": metadata["labels"]},
    }
    metadata["labels"] = template.labels | metadata["labels"]
    metadata["annotations"] = template.annotations | {
        # No successor has this folder, so an engine that outlives this pod cannot get other weights.
        names.REPLICA_ANNOTATION: f"{index}-{round(now.timestamp() * 1000):x}",
        names.SPEC_HASH_ANNOTATION: spec_hash(spec),
        names.PEERS_ANNOTATION: peers,
    }
    pod = {
        **template.model_dump(by_alias=True, include=_PASSED_ON, exclude_defaults=True),
        "securityContext": _groups(spec),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS + 10,
        "topologySpreadConstraints": [spread],
    }
    container = keeper.own_container(pod, cache, "keeper") | _serving(spec)
    pod["containers"] = [container]
    if wiring.access is Access.DRA:
        gpus.use_claim(pod, [container], resourceClaimName=gpus.claim_name(name, index))
    elif wiring.access:
        gpus.reserve(container, spec.gpus)
    sockets.add_volume(pod, name)
    sockets.mount(container, writable=True)
    packages.add_copier(pod, operator_image, for_keeper=True)
    packages.supply(pod, container, spec.engine.image)
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}
    wiring.apply_to(body)
    return body


def _groups(spec: Spec) -> Object:
    given = spec.pod_template.security_context
    writable = {"fsGroup": UNPRIVILEGED_UID, "fsGroupChangePolicy": "OnRootMismatch"}
    return (writable if spec.hub.download_claim else {}) | (given.to_json() if given else {})


def _serving(spec: Spec) -> Object:
    ending = (f"--drain-timeout={_DRAIN_SECONDS}", "--failure-file=/dev/termination-log")
    return {
        "command": [*keeper.PROGRAM, "serve"],
        "args": keeper.serve_arguments(spec, *ending),
        "ports": [
            {"name": "status", "containerPort": names.STATUS_PORT},
            {"name": "metrics", "containerPort": names.HTTP_PORT},
        ],
        # Patient, as a restart drops the cache. A hung keeper cannot drain, so it gets no time to.
        "livenessProbe": _probe(
            LIVENESS, periodSeconds=10, failureThreshold=6, terminationGracePeriodSeconds=5
        ),
        "readinessProbe": _probe(READINESS, periodSeconds=2),
    }


def _probe(service: str, **timing: int) -> Object:
    return {"grpc": {"port": names.STATUS_PORT, "service": service}, "timeoutSeconds": 5, **timing}
