"""Takes a snapshot. It lists afresh, since kopf's indices can keep what went during a gap in a watch."""

import asyncio
from datetime import UTC, datetime

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.controller.keepers import Keepers
from weightcache_operator.decisions.snapshot import CacheKey, EnginePod, Pod, Replica, Snapshot
from weightcache_operator.kube import Kube
from weightcache_operator.specs.sockets import claim_name


async def gather(kube: Kube, keepers: Keepers, key: CacheKey) -> Snapshot:
    namespace, name = key
    body, daemons, engines, claim, volumes = await asyncio.gather(
        kube.get(names.KIND, namespace, name),
        kube.list("Pod", namespace, {names.ROLE_LABEL: names.DAEMON_ROLE, names.OWNER_LABEL: name}),
        kube.list("Pod", namespace, {names.ROLE_LABEL: names.ENGINE_ROLE, names.CACHE_LABEL: name}),
        kube.get("PersistentVolumeClaim", namespace, claim_name(name)),
        kube.list(
            "PersistentVolume", None, {names.OWNER_NAMESPACE_LABEL: namespace, names.OWNER_LABEL: name}
        ),
    )
    pods = [Pod(daemon) for daemon in daemons]
    statuses = await keepers.statuses(
        key, {pod.uid: pod.status["podIP"] for pod in pods if pod.status.get("podIP") and not pod.finished}
    )
    engine_pods = tuple(map(EnginePod, engines))
    binding = any(engine.gated for engine in engine_pods)  # nothing else needs the nodes
    labels = {node: await _node_labels(kube, node) for pod in pods if binding and (node := pod.node)}
    cache = WeightCache.model_validate(body) if body else None
    return Snapshot(
        key=key,
        taken=datetime.now(UTC),
        cache=cache if cache and not cache.metadata.deletion_timestamp else None,
        replicas=tuple(
            Replica(pod.body, statuses.get(pod.uid), labels.get(pod.node or "", {})) for pod in pods
        ),
        engines=engine_pods,
        claim=claim,
        volumes=tuple(volumes),
    )


async def _node_labels(kube: Kube, name: str) -> dict[str, str]:
    node = await kube.get("Node", None, name)
    return dict(node["metadata"].get("labels", {})) if node else {}
