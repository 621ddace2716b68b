"""A replica's daemon pod."""

import copy
import json
from datetime import datetime
from typing import NamedTuple, cast

from weightcache.protocol.services import LIVENESS, READINESS
from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.core import Container, EnvVar, ObjectMeta, PodBody, PodSpec, Volume
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import gpus, keeper, memory, packages, parts, sockets
from weightcache_operator.pods.ownership import owned_by, owned_metadata, ranked
from weightcache_operator.pods.parts import SHARED_MEMORY, UNPRIVILEGED_UID
from weightcache_operator.pods.selectors import PREFERRED, REQUIRED
from weightcache_operator.pods.serve import serve_arguments
from weightcache_operator.pods.wiring import Wiring, served, spec_hash

# No longer, as the deletion of a namespace can sleep for half of its pods' grace period.
_DRAIN_SECONDS = 600
_IP_VARIABLE = "WEIGHTCACHE_POD_IP"
_PASSED_ON = {"node_selector", "affinity", "tolerations", "priority_class_name", "service_account_name"}


class Following(NamedTuple):
    """A place behind the first daemon pod of a replica that spans nodes."""

    node_rank: int
    leader: PodBody


def leader_mark(leader: PodBody) -> str:
    """A pod's address can change, if its node restarts."""
    return f"{leader['metadata']['uid']} {leader.get('status', {}).get('podIP')}"


def daemon_pod(
    cache: WeightCache,
    index: int,
    wiring: Wiring,
    operator_image: str,
    now: datetime,
    peers: str = "",
    following: Following | None = None,
    host_bytes: int = 0,
    asked: Asked | None = None,
) -> PodBody:
    given, template = tags(cache.spec), cache.spec.pod_template
    cache = cache.completed_by(asked)
    name, spec = cache.metadata.name, cache.spec
    node_rank = following.node_rank if following else 0
    metadata = owned_metadata(cache, ranked(f"{name}-daemon-{index}", node_rank), names.DAEMON_ROLE)
    spread = {
        "maxSkew": 1,
        "topologyKey": names.HOSTNAME_LABEL,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": metadata["labels"]},
    }
    daemons = metadata["labels"]
    metadata["labels"] = given["labels"] | daemons
    metadata["annotations"] = given["annotations"] | {
        # No successor has this folder, so an engine that outlives this pod cannot get other weights.
        names.REPLICA_ANNOTATION: f"{index}-{round(now.timestamp() * 1000):x}",
        names.PEERS_ANNOTATION: peers,
    }
    passed_on = cast(PodSpec, template.model_dump(by_alias=True, include=_PASSED_ON, exclude_defaults=True))
    like_pod, like_container = _likeness(asked, spec)
    pod: PodSpec = {
        **like_pod,
        **passed_on,
        "securityContext": like_pod.get("securityContext", {}) | _groups(spec),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS + 10,
        "topologySpreadConstraints": [spread, *(spread | each for each in (asked.spread if asked else ()))],
    }
    container = keeper.own_container(pod, cache, names.KEEPER_CONTAINER, keeper.uid_of(spec), like_container)
    container |= _serving(spec)
    if asked:
        metadata["annotations"] |= {
            names.WEIGHTS_ANNOTATION: asked.weights,
            names.ASKED_ANNOTATION: asked.digest,
        }
        if asked.devices:
            metadata["annotations"][names.OWN_CLAIM_ANNOTATION] = "true"
        for key in asked.apart:
            _keep_apart(pod, key, daemons)
    memory.cover(container, spec, host_bytes)
    if spec.nodes > 1:
        _join_group(metadata, pod, container, cache, following)
    if spec.dialect and not (wiring.host_namespaces or parts.shared_memory_mount(container)):
        # The ranks' NCCL needs more than a container's usual 64 MiB.
        volume = Volume(name="weightcache-shm", emptyDir={"medium": "Memory"})
        parts.mount_volume(pod, container, volume, SHARED_MEMORY)
    pod["containers"] = [container]
    if wiring.access is Access.DRA:
        gpus.use_claim(pod, [container], resourceClaimName=gpus.claim_name(name, index, node_rank))
    elif wiring.access:
        gpus.reserve(container, spec.gpus)
    sockets.add_volume(pod, name)
    sockets.mount(container, writable=True)
    packages.add_copier(pod, operator_image, for_keeper=True)
    packages.supply(pod, container, spec.engine.image)
    body: PodBody = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}
    wiring.apply_to(body)
    return body


def _join_group(
    metadata: ObjectMeta, pod: PodSpec, container: Container, cache: WeightCache, following: Following | None
) -> None:
    if following:
        group = following.leader["metadata"]["labels"][names.GROUP_LABEL]
        leader, node_rank = keeper.status_address(following.leader["status"]["podIP"]), following.node_rank
        metadata["annotations"][names.LEADER_ANNOTATION] = leader_mark(following.leader)
        metadata["annotations"][names.NODE_RANK_ANNOTATION] = str(node_rank)
    else:
        group = metadata["annotations"][names.REPLICA_ANNOTATION]
        leader, node_rank = f"$({_IP_VARIABLE}):{names.STATUS_PORT}", 0
        own_address = EnvVar(name=_IP_VARIABLE, valueFrom={"fieldRef": {"fieldPath": "status.podIP"}})
        parts.add_variables(container, own_address)
    container["args"][:0] = [f"--nodes={cache.spec.nodes}", f"--node-rank={node_rank}", f"--leader={leader}"]
    metadata["labels"][names.GROUP_LABEL] = group
    members = {names.OWNER_LABEL: cache.metadata.name, names.GROUP_LABEL: group}
    _keep_apart(pod, names.HOSTNAME_LABEL, members)


def tags(spec: Spec) -> dict[str, dict[str, str]]:
    """The labels and annotations of a daemon pod that follow its spec in place."""
    given = {"labels": spec.pod_template.labels, "annotations": spec.pod_template.annotations}
    own = {names.SPEC_HASH_ANNOTATION: spec_hash(spec), names.SERVES_ANNOTATION: served(spec)}
    if any(given.values()):
        own[names.TAGS_ANNOTATION] = json.dumps({kind: sorted(each) for kind, each in given.items()})
    return given | {"annotations": given["annotations"] | own}


def budget(daemon: PodBody) -> Object:
    """A drain must move the engines first. The deletion of their daemon could not be taken back."""
    selector = {"matchLabels": {names.GUARD_LABEL: daemon["metadata"]["uid"]}}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owned_by(daemon),
        "spec": {"minAvailable": 1, "selector": selector},
    }


def prefer_node(pod: PodSpec, node: str) -> None:
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    terms = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {}).setdefault(PREFERRED, [])
    terms.append({"weight": 100, "preference": there})
    del pod["topologySpreadConstraints"][0]  # ours, which would pull the other way


def _likeness(asked: Asked | None, spec: Spec) -> tuple[PodSpec, Container]:
    pod, container = copy.deepcopy((asked.pod, asked.container)) if asked else ({}, {})
    own = {each.name for each in spec.pod_template.volumes}
    pod["volumes"] = [each for each in pod.get("volumes", ()) if each["name"] not in own]
    return cast(PodSpec, pod), cast(Container, container)


def _keep_apart(pod: PodSpec, topology_key: str, labels: dict[str, str]) -> None:
    terms = pod.setdefault("affinity", {}).setdefault("podAntiAffinity", {}).setdefault(REQUIRED, [])
    parts.add_once(terms, {"topologyKey": topology_key, "labelSelector": {"matchLabels": labels}})


def _groups(spec: Spec) -> Object:
    given = spec.pod_template.security_context
    writable = {"fsGroup": UNPRIVILEGED_UID, "fsGroupChangePolicy": "OnRootMismatch"}
    return (writable if spec.hub.download_claim else {}) | (given.to_json() if given else {})


def _serving(spec: Spec) -> Container:
    ending = (f"--drain-timeout={_DRAIN_SECONDS}", "--failure-file=/dev/termination-log")
    return {
        "command": [*keeper.PROGRAM, "serve"],
        "args": serve_arguments(spec, f"--health-address=[::]:{names.PROBE_PORT}", *ending),
        "ports": [
            {"name": "status", "containerPort": names.STATUS_PORT},
            {"name": "metrics", "containerPort": names.HTTP_PORT},
            {"name": "health", "containerPort": names.PROBE_PORT},
        ],
        # Patient, as a restart drops the cache. A hung keeper cannot drain, so it gets no time to.
        "livenessProbe": _probe(
            LIVENESS, periodSeconds=10, failureThreshold=6, terminationGracePeriodSeconds=5
        ),
        "readinessProbe": _probe(READINESS, periodSeconds=2),
    }


def _probe(service: str, **timing: int) -> Object:
    return {"grpc": {"port": names.PROBE_PORT, "service": service}, "timeoutSeconds": 5, **timing}
