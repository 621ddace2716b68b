"""Takes a snapshot. It lists afresh, since kopf's indices can keep what went during a gap in a watch."""

import asyncio
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import cast

from weightcache_operator.access import resolve_access
from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.controller.keepers import Keepers
from weightcache_operator.decisions.snapshot import CacheKey, Snapshot, is_going
from weightcache_operator.decisions.views import EnginePod, KeeperReport, Pod, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube
from weightcache_operator.pods.sockets import claim_name
from weightcache_operator.pods.wiring import spec_hash

_REVISION_ANNOTATION = "deployment.kubernetes.io/revision"


async def gather(kube: Kube, keepers: Keepers, installation: Installation, key: CacheKey) -> Snapshot:
    namespace, name = key
    body, daemon_bodies, engine_bodies, claim, volumes = await asyncio.gather(
        kube.get(names.KIND, namespace, name),
        kube.list("Pod", namespace, {names.ROLE_LABEL: names.DAEMON_ROLE, names.OWNER_LABEL: name}),
        kube.list("Pod", namespace, {names.ROLE_LABEL: names.ENGINE_ROLE, names.CACHE_LABEL: name}),
        kube.get("PersistentVolumeClaim", namespace, claim_name(name)),
        list_volumes(kube, key),
    )
    cache = WeightCache.model_validate(body) if body and not is_going(body) else None
    daemons = tuple(Pod(cast(PodBody, each)) for each in daemon_bodies)
    engines = tuple(EnginePod(cast(PodBody, each)) for each in engine_bodies)
    pods = [*daemons, *(each for each in engines if each.has_own_keeper and each.daemon_uid == each.uid)]
    report = await keepers.follow(
        key,
        {pod.uid: pod.status["podIP"] for pod in pods if pod.status.get("podIP") and not pod.finished},
        held={each.daemon_uid for each in engines if not (each.finished or each.has_own_keeper)},
    )
    access = (
        await resolve_access(kube, installation, cache.spec, _access_in_use(cache, pods)) if cache else None
    )
    owned = {names.ROLE_LABEL: names.GPUS_ROLE, names.OWNER_LABEL: name}
    gpu_claims = await kube.list("ResourceClaim", namespace, owned) if access is Access.DRA else []
    waiting = [engine for engine in engines if engine.waiting]
    nodes = await _get_all(
        kube,
        "Node",
        None,
        (each.node for each in pods if each.terminating or (waiting and not each.has_own_keeper)),
    )
    return Snapshot(
        key=key,
        taken=datetime.now(UTC),
        cache=cache,
        replicas=tuple(Replica(pod.body, report.get(pod.uid, KeeperReport())) for pod in pods),
        engines=engines,
        claim=claim,
        volumes=tuple(volumes),
        access=access,
        gpu_claims={each["metadata"]["name"]: each for each in gpu_claims},
        nodes=nodes,
        revisions=await _revisions(kube, namespace, engines, waiting),
    )


async def list_volumes(kube: Kube, key: CacheKey) -> list[Object]:
    labels = {names.OWNER_NAMESPACE_LABEL: key.namespace, names.OWNER_LABEL: key.name}
    return await kube.list("PersistentVolume", None, labels)


def _access_in_use(cache: WeightCache, pods: Sequence[Pod]) -> str | None:
    wanted = spec_hash(cache.spec)
    current = (pod for pod in pods if pod.live and pod.annotation(names.SPEC_HASH_ANNOTATION) == wanted)
    return next((pod.annotation(names.ACCESS_ANNOTATION) or Access.DEVICE_PLUGIN for pod in current), None)


async def _revisions(
    kube: Kube, namespace: str, engines: Sequence[EnginePod], waiting: Sequence[EnginePod]
) -> dict[str, int]:
    """The age of a pod does not tell: a predecessor's ReplicaSet replaces it with a newer one."""
    rolling: list[str | None] = []
    for deployment in {engine.deployment for engine in waiting} - {None}:
        sets = {engine.replica_set for engine in engines if engine.live and engine.deployment == deployment}
        rolling += sets if len(sets) > 1 else ()
    found = await _get_all(kube, "ReplicaSet", namespace, rolling)
    texts = {
        name: each["metadata"].get("annotations", {}).get(_REVISION_ANNOTATION, "")
        for name, each in found.items()
    }
    return {name: int(text) for name, text in texts.items() if text.isdecimal()}


async def _get_all(
    kube: Kube, kind: str, namespace: str | None, wanted: Iterable[str | None]
) -> dict[str, Object]:
    found = await asyncio.gather(*(kube.get(kind, namespace, name) for name in set(wanted) if name))
    return {each["metadata"]["name"]: each for each in found if each}
