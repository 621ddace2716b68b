"""A WeightCache's conditions, from those of its replicas and from what keeps others from being made."""

from weightcache.protocol.status import SEE_READY, ConditionType
from weightcache_operator.api import names
from weightcache_operator.api.records import timestamp
from weightcache_operator.api.status import (
    Condition,
)
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.groups import vacancies
from weightcache_operator.decisions.health import failure_of, replica_verdict
from weightcache_operator.decisions.memory import MEMORY_RESERVED, memory_verdict
from weightcache_operator.decisions.rollout import awaited
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods.sockets import claim_name

_REPLICA_CONDITIONS = (
    ConditionType.SCHEDULED,
    ConditionType.WEIGHTS_LOADED,
    ConditionType.AUTOTUNED,
    ConditionType.WORKSPACE_RELEASED,
    ConditionType.READY,
)


def decide_conditions(
    snapshot: Snapshot, cache: WeightCache, refusal: str | None, resize_refusal: str | None
) -> list[Condition]:
    replicas = snapshot.current_replicas
    pods = [pod for replica in replicas for pod in (*snapshot.followers(replica), replica)]
    # Failing replicas first, as the first unmet verdict is the one shown.
    pods.sort(key=lambda pod: (failure_of(pod) is None, pod.keeper is not None and cache.spec.nodes > 1))
    obstacle = (
        Verdict(False, "CreateRefused", refusal) if refusal else first_finding(_OBSTACLES, snapshot, cache)
    )
    shortfall = _shortfall(snapshot, cache, obstacle)
    if refusal and any(vacancies(snapshot, cache, each) for each in replicas):
        # A leader that lacks a follower would only ever say that it is gathering.
        pods, shortfall = list(filter(failure_of, pods)), obstacle
    verdicts = {kind: _of_all(pods, kind, shortfall) for kind in _REPLICA_CONDITIONS}
    failing = bool(obstacle) or any(map(failure_of, pods))
    partly_serving = any(replica.ready for replica in snapshot.own_replicas)
    verdicts[ConditionType.DEGRADED] = _degraded(verdicts[ConditionType.READY], failing or partly_serving)
    ready = verdicts[ConditionType.READY]
    for kind, verdict in verdicts.items():
        if not ready.holds and kind != ConditionType.READY and verdict.message == ready.message:
            verdicts[kind] = Verdict(verdict.holds, verdict.reason, SEE_READY)
    if cache.spec.uses_host_memory:
        verdicts[MEMORY_RESERVED] = memory_verdict(snapshot, cache, resize_refusal)
    now = timestamp(snapshot.taken)
    return [_condition(cache, kind, verdict, now) for kind, verdict in verdicts.items()]


def wanted_replicas(snapshot: Snapshot, cache: WeightCache) -> int:
    return (
        sum(each.live for each in snapshot.own_replicas) if cache.spec.in_engine_pod else cache.spec.replicas
    )


def _no_gpu_route(snapshot: Snapshot, cache: WeightCache) -> Verdict | None:
    if snapshot.wiring(cache).possible:
        return None
    message = "this cluster has neither DRA nor a runtime that honours NVIDIA_VISIBLE_DEVICES"
    return Verdict(False, "NoGPURoute", f"{message}, so two pods cannot share a GPU; use placement Sidecar")


def _claim_in_use(snapshot: Snapshot, cache: WeightCache) -> Verdict | None:
    if not snapshot.claim_is_stale:
        return None
    pods = (*snapshot.replicas, *snapshot.engines)
    holders = ", ".join(pod.name for pod in pods if pod.node and not pod.finished)
    message = f"the old claim {claim_name(cache.metadata.name)} must go first"
    return Verdict(False, "ClaimInUse", f"{message}; delete {holders} if that lasts" if holders else message)


def _finished_replica(snapshot: Snapshot, cache: WeightCache) -> Verdict | None:
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            message = f"{replica.name}: {replica.status.get('message', 'it has stopped')}"
            return Verdict(False, replica.status.get("reason", "Finished"), message)
    return None


# These keep daemon pods from being made.
_OBSTACLES = (_no_gpu_route, _claim_in_use, _finished_replica)


def _shortfall(snapshot: Snapshot, cache: WeightCache, obstacle: Verdict | None) -> Verdict | None:
    have, wanted = len(snapshot.current_replicas), wanted_replicas(snapshot, cache)
    if wanted == 0 and cache.spec.in_engine_pod:
        message = f"no pod with the label {names.CACHE_LABEL}: {cache.metadata.name} has started"
        return obstacle or Verdict(False, "NoEngines", message)
    if wanted == 0:
        return Verdict(False, "ScaledToZero", "spec.replicas is 0")
    if have >= wanted:
        return None
    message = f"{have} of {wanted} replicas run the current spec"
    if step := awaited(snapshot, cache):
        message += f"; waiting for {step}"
    elif bare := [each.name for each in snapshot.outdated_replicas if not each.will_be_made_again]:
        message += f"; {bare[0]} has no controller, so make it again yourself"
    return obstacle or Verdict(False, "Progressing", message)


def _of_all(replicas: list[Replica], kind: str, shortfall: Verdict | None) -> Verdict:
    verdicts = [replica_verdict(replica, kind) for replica in replicas]
    unmet = next((verdict for verdict in verdicts if not verdict.holds), shortfall)
    leaders = sum(not each.node_rank for each in replicas)
    if unmet or leaders == 1:
        return unmet or verdicts[-1]
    return Verdict(True, verdicts[0].reason, f"true of all {leaders} replicas")


def _degraded(ready: Verdict, impaired: bool) -> Verdict:
    if impaired and not ready.holds:
        return Verdict(True, ready.reason, ready.message)
    return Verdict(False, "AsExpected", "no replica is failing")


def _condition(cache: WeightCache, kind: str, verdict: Verdict, now: str) -> Condition:
    before = next((each for each in cache.status.conditions if each.type == kind), None)
    unchanged = before and (before.status == "True") == verdict.holds
    return Condition(
        type=kind,
        status="True" if verdict.holds else "False",
        reason=verdict.reason,
        message=verdict.message,
        observed_generation=cache.metadata.generation,
        last_transition_time=before.last_transition_time if before and unchanged else now,
    )
