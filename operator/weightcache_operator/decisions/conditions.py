"""A WeightCache's conditions, from those of its replicas and from what keeps others from being made."""

from weightcache.protocol.status import SEE_READY, ConditionType
from weightcache_operator.api import names
from weightcache_operator.api.records import timestamp
from weightcache_operator.api.status import Condition, EngineFailure
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.health import failure_of, replica_verdict
from weightcache_operator.decisions.memory import MEMORY_RESERVED, memory_verdict
from weightcache_operator.decisions.rollout import awaited
from weightcache_operator.decisions.routes import NO_ROUTE, no_route
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.upgrades import awaited_by_guests
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods.sockets import claim_name
from weightcache_operator.pods.workloads import uses_cache

_REPLICA_CONDITIONS = (
    ConditionType.SCHEDULED,
    ConditionType.WEIGHTS_LOADED,
    ConditionType.AUTOTUNED,
    ConditionType.WORKSPACE_RELEASED,
    ConditionType.READY,
)


def decide_conditions(
    snapshot: Snapshot,
    cache: WeightCache,
    wanted: int,
    failures: list[EngineFailure],
    refusal: str | None,
    resize_refusal: str | None,
) -> list[Condition]:
    replicas = snapshot.current_replicas
    pods = [pod for replica in replicas for pod in (*snapshot.followers(replica), replica)]
    # Failing replicas first, as the first unmet verdict is the one shown.
    pods.sort(key=lambda pod: (failure_of(pod) is None, bool(pod.keeper and pod.label(names.GROUP_LABEL))))
    obstacle = (
        Verdict(False, "CreateRefused", refusal) if refusal else first_finding(_OBSTACLES, snapshot, cache)
    )
    shortfall = _shortfall(snapshot, cache, wanted, obstacle)
    if refusal and any(each.label(names.GROUP_LABEL) and not each.ready for each in replicas):
        # A leader that lacks a follower would only ever say that it is gathering.
        pods, shortfall = list(filter(failure_of, pods)), obstacle
    verdicts = {kind: _of_all(pods, kind, shortfall) for kind in _REPLICA_CONDITIONS}
    ready = verdicts[ConditionType.READY]
    failing = bool(obstacle) or any(map(failure_of, pods))
    partly_serving = any(replica.ready for replica in snapshot.own_replicas)
    verdicts[ConditionType.UP_TO_DATE] = _up_to_date(snapshot, cache)
    verdicts[ConditionType.DEGRADED] = (
        _degraded(ready, failing, partly_serving, failures)
        or _wrong_target(snapshot, cache)
        or Verdict(False, "AsExpected", "no replica and no engine is failing")
    )
    for kind, verdict in verdicts.items():
        if not ready.holds and kind != ConditionType.READY and verdict.message == ready.message:
            verdicts[kind] = Verdict(verdict.holds, verdict.reason, SEE_READY)
    if cache.spec.uses_host_memory:
        verdicts[MEMORY_RESERVED] = memory_verdict(snapshot, cache, resize_refusal)
    now = timestamp(snapshot.taken)
    return [_condition(cache, kind, verdict, now) for kind, verdict in verdicts.items()]


def _no_gpu_route(snapshot: Snapshot, cache: WeightCache) -> Verdict | None:
    specs = map(snapshot.spec_for, snapshot.engines) if cache.spec.target_ref else [cache.spec]
    message = next(filter(None, (no_route(snapshot, each) for each in specs if each)), None)
    return Verdict(False, NO_ROUTE, message) if message else None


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


def _shortfall(
    snapshot: Snapshot, cache: WeightCache, wanted: int, obstacle: Verdict | None
) -> Verdict | None:
    have = len(snapshot.current_replicas)
    if wanted == 0:
        return _why_none(snapshot, cache, obstacle)
    if have >= wanted:
        return None
    return obstacle or Verdict(False, "Progressing", f"{have} of {wanted} replicas run the current spec")


def _why_none(snapshot: Snapshot, cache: WeightCache, obstacle: Verdict | None) -> Verdict:
    label, target, body = (
        f"{names.CACHE_LABEL}: {cache.metadata.name}",
        cache.spec.target_ref,
        snapshot.target,
    )
    if cache.spec.in_engine_pod and target is None:
        return obstacle or Verdict(False, "NoEngines", f"no pod with the label {label} has started")
    if target is None:
        return Verdict(False, "ScaledToZero", "spec.replicas is 0")
    if any(each.live for each in snapshot.engines):
        return obstacle or Verdict(
            False, "Progressing", "no engine pod asks for a replica of the current spec"
        )
    if body is None:
        return Verdict(False, "TargetNotFound", f"there is no {target} in this namespace")
    if not uses_cache(target, body, cache.metadata.name):
        return Verdict(False, "NoEngines", f"add the label {label} to the pod template of {target}")
    if body["spec"].get("replicas") == 0:
        return Verdict(False, "ScaledToZero", f"{target} has no replicas")
    return Verdict(False, "NoEngines", f"{target} has no pod; if that lasts, see the namespace's Events")


def _up_to_date(snapshot: Snapshot, cache: WeightCache) -> Verdict:
    if step := awaited(snapshot, cache) or awaited_by_guests(snapshot):
        return Verdict(False, "Progressing", f"waiting for {step}")
    return Verdict(True, "AsExpected", "no replica runs an earlier spec")


def _of_all(replicas: list[Replica], kind: str, shortfall: Verdict | None) -> Verdict:
    verdicts = [replica_verdict(replica, kind) for replica in replicas]
    unmet = next((verdict for verdict in verdicts if not verdict.holds), shortfall)
    leaders = sum(not each.node_rank for each in replicas)
    if unmet or leaders == 1:
        return unmet or verdicts[-1]
    return Verdict(True, verdicts[0].reason, f"true of all {leaders} replicas")


def _degraded(
    ready: Verdict, failing: bool, partly_serving: bool, failures: list[EngineFailure]
) -> Verdict | None:
    if failures and (ready.holds or not failing):
        return Verdict(True, failures[0].reason, f"{failures[0].pod}: {failures[0].message}")
    if (failing or partly_serving) and not ready.holds:
        return Verdict(True, ready.reason, ready.message)
    return None


def _wrong_target(snapshot: Snapshot, cache: WeightCache) -> Verdict | None:
    """Such a pod is served all the same, as a typo must not keep a workload from replacing its pods."""
    target = cache.spec.target_ref
    for engine in snapshot.engines:
        if engine.live and target not in (None, engine.workload):
            remedy = f"mend targetRef, or label that pod {names.CACHE_LABEL}: {names.AUTO_CACHE}"
            return Verdict(True, "WrongTarget", f"{engine.name} is not of {target}; {remedy}")
    return None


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
