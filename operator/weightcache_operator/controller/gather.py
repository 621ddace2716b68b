"""Takes a snapshot. It lists afresh, since kopf's indices can keep what went during a gap in a watch."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import cast

from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.controller.keepers import Endpoint, Keepers
from weightcache_operator.decisions.fit import keepers_fit
from weightcache_operator.decisions.snapshot import CacheKey, Snapshot
from weightcache_operator.decisions.views import EnginePod, KeeperReport, Pod, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube
from weightcache_operator.pods.ownership import is_going
from weightcache_operator.pods.seeding import keyed_for
from weightcache_operator.pods.selectors import Fit
from weightcache_operator.pods.sockets import claim_name
from weightcache_operator.pods.wiring import current_hashes
from weightcache_operator.pods.workloads import auto_name
from weightcache_operator.routes import Route, handover_in, needs_sidecar, resolve_route


async def gather(kube: Kube, keepers: Keepers, installation: Installation, key: CacheKey) -> Snapshot:
    namespace, name = key
    body, owned_pods, labelled_pods, claim, volumes = await asyncio.gather(
        kube.get(names.KIND, namespace, name),
        kube.list("Pod", namespace, {names.OWNER_LABEL: name}),
        kube.list("Pod", namespace, {names.ROLE_LABEL: names.ENGINE_ROLE, names.CACHE_LABEL: name}),
        kube.get("PersistentVolumeClaim", namespace, claim_name(name)),
        list_volumes(kube, key),
    )
    cache = WeightCache.model_validate(body) if body and not is_going(body) else None
    unowned_pods = (each for each in labelled_pods if names.OWNER_LABEL not in each["metadata"]["labels"])
    views = [Pod(cast(PodBody, each)) for each in (*owned_pods, *unowned_pods)]
    daemons = [each for each in views if each.label(names.ROLE_LABEL) == names.DAEMON_ROLE]
    engines = tuple(EnginePod(at.body) for at in views if at.label(names.ROLE_LABEL) == names.ENGINE_ROLE)
    pods = [*daemons, *(each for each in engines if each.has_own_keeper and each.daemon_uid == each.uid)]
    report = await keepers.follow(
        key,
        {
            pod.uid: Endpoint(pod.status["podIP"], keyed_for(pod.body))
            for pod in pods
            if pod.status.get("podIP") and not pod.finished
        },
        held={each.daemon_uid for each in engines if not (each.finished or each.has_own_keeper)},
    )
    has_waiting = any(engine.waiting for engine in engines)
    node_names = {at.node for at in pods if at.terminating or (has_waiting and not at.has_own_keeper)}
    found = await asyncio.gather(*(kube.get("Node", None, each) for each in node_names if each))
    nodes = {each["metadata"]["name"]: each for each in found if each}
    route = await _route(kube, installation, cache, pods, engines, nodes) if cache else Route()
    owned = {names.ROLE_LABEL: names.GPUS_ROLE, names.OWNER_LABEL: name}
    has_claims = route.access is Access.DRA or (cache and _may_have_claims(cache, views))
    gpu_claims = await kube.list("ResourceClaim", namespace, owned) if has_claims else []
    needs_policies = installation.network_policies and any(each.spans_nodes for each in engines)
    snapshot = Snapshot(
        key=key,
        taken=datetime.now(UTC),
        cache=cache,
        replicas=tuple(Replica(pod.body, report.get(pod.uid, KeeperReport())) for pod in pods),
        engines=engines,
        socket_claim=claim,
        volumes=tuple(volumes),
        access=route.access,
        handover=route.handover,
        route_obstacle=route.obstacle,
        gpu_claims={each["metadata"]["name"]: each for each in gpu_claims},
        nodes=nodes,
        scout=next((each for each in views if each.label(names.ROLE_LABEL) == names.SCOUT_ROLE), None),
        policies=await kube.list("NetworkPolicy", namespace, {}) if needs_policies else None,
    )
    target = await _target(kube, snapshot)
    if target and not cache and await needs_sidecar(kube, installation, namespace, _fit(None, engines)):
        snapshot = replace(snapshot, access=Access.SAME_CONTAINER)
    return replace(snapshot, target=target)


async def list_volumes(kube: Kube, key: CacheKey) -> list[Object]:
    labels = {names.OWNER_NAMESPACE_LABEL: key.namespace, names.OWNER_LABEL: key.name}
    return await kube.list("PersistentVolume", None, labels)


async def _route(
    kube: Kube,
    installation: Installation,
    cache: WeightCache,
    pods: Sequence[Pod],
    engines: Sequence[EnginePod],
    nodes: Mapping[str, Object],
) -> Route:
    """While no pod is to be made or bound, the status stands and the cluster is not read."""
    spec, wanted = cache.spec, current_hashes(cache.spec)
    current = (pod for pod in pods if pod.live and pod.annotation(names.SPEC_HASH_ANNOTATION) in wanted)
    # A pod with a claim of its own takes DRA, and that must not decide for the pods with none.
    plain = (pod for pod in current if not pod.annotation(names.OWN_CLAIM_ANNOTATION))
    fit = _fit(spec, engines)
    if spec.target_ref and (engine := _first_waiting(engines)):
        plain = (pod for pod in plain if _could_serve(pod, engine, nodes, fit))
    in_use = next(filter(None, (pod.annotation(names.ACCESS_ANNOTATION) for pod in plain)), None)
    said = None if any(each.waiting for each in engines) else cache.resolved
    if said and spec.target_ref:
        in_use = said.gpu_access or in_use  # an earlier template's replicas may be on another route
    elif said and (spec.in_engine_pod or not spec.replicas):
        in_use = in_use or said.gpu_access
    if {each.had_a_claim for each in engines if each.live} == {True}:
        in_use = Access.DRA
    namespace = cache.metadata.namespace
    return await resolve_route(kube, installation, spec, in_use, handover_in(said), namespace, fit)


def _first_waiting(engines: Sequence[EnginePod]) -> EnginePod | None:
    return next((each for each in engines if each.waiting and not each.had_a_claim), None)


def _could_serve(
    keeper: Pod, engine: EnginePod, nodes: Mapping[str, Object], fit: Callable[[Object], Fit]
) -> bool:
    """A workload may move to a pool that gives out its GPUs in another way."""
    if node := nodes.get(keeper.node or ""):
        return fit(node) is not Fit.RULED_OUT
    return keeper.annotation(names.ASKED_ANNOTATION) == (engine.asked and engine.asked.digest)


def _fit(spec: Spec | None, engines: Sequence[EnginePod]) -> Callable[[Object], Fit]:
    """Of the keeper's pod, which is of use only on a node that its engine can take too."""
    pods = [engine.body["spec"]] if (engine := _first_waiting(engines)) else []
    return partial(keepers_fit, [*pods, cast(PodSpec, spec.pod_template.to_json())] if spec else pods)


def _may_have_claims(cache: WeightCache, pods: Sequence[Pod]) -> bool:
    """Off the cache's own route too. A claim outlasts its daemon pod, and that pod's refusal."""
    is_refused = any(each.reason == "CreateRefused" for each in cache.status.conditions)
    said = (each.resource_claim for each in cache.status.replica_statuses)
    return is_refused or any(said) or any(each.gpu_claim for each in pods)


async def _target(kube: Kube, snapshot: Snapshot) -> Object | None:
    """Read only when a decision may turn on it."""
    live = [each for each in snapshot.engines if each.live]
    if snapshot.cache is None:
        workloads = (each.workload for each in live if each.workload)
        workload = next((each for each in workloads if auto_name(each) == snapshot.key.name), None)
        is_asked_for = any(each.label(names.OWNER_LABEL) for each in live)
    else:
        workload = snapshot.cache.spec.target_ref
        is_asked_for = not (live and all(map(snapshot.engines_of, snapshot.live_replicas)))
    if workload and is_asked_for:
        return await kube.get(workload.kind, snapshot.key.namespace, workload.name)
    return None
