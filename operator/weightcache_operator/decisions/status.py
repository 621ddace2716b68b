"""A WeightCache's status."""

from weightcache.protocol import messages as pb
from weightcache.protocol.status import ConditionType, format_bytes, served_bytes
from weightcache_operator.api.types import Condition, ReplicaStatus, StageTime, Status, WeightCache, timestamp
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.health import failure_of, replica_verdict
from weightcache_operator.decisions.snapshot import Replica, Snapshot
from weightcache_operator.specs.sockets import claim_name

_REPLICA_CONDITIONS = (
    ConditionType.SCHEDULED,
    ConditionType.WEIGHTS_LOADED,
    ConditionType.AUTOTUNED,
    ConditionType.WORKSPACE_RELEASED,
    ConditionType.READY,
)


def decide_status(snapshot: Snapshot, cache: WeightCache, refusal: str | None) -> Status:
    """`refusal` is why the API server would not create something that the cache needs."""
    # Failing replicas first, as the first unmet verdict is the one shown.
    replicas = sorted(snapshot.current_replicas, key=lambda replica: failure_of(replica) is None)
    obstacle = _obstacle(snapshot, refusal)
    shortfall = _shortfall(snapshot, cache, obstacle)
    verdicts = {kind: _of_all(replicas, kind, shortfall) for kind in _REPLICA_CONDITIONS}
    failing = bool(obstacle) or any(map(failure_of, replicas))
    partly_serving = any(replica.ready for replica in snapshot.own_replicas)
    verdicts[ConditionType.DEGRADED] = _degraded(verdicts[ConditionType.READY], failing or partly_serving)

    ready = [replica.keeper for replica in replicas if replica.ready and replica.keeper]
    return Status(
        observed_generation=cache.metadata.generation,
        replicas=len(snapshot.own_replicas),
        ready_replicas=len(ready),
        ready=f"{len(ready)}/{cache.spec.replicas}",
        size=format_bytes(served_bytes(ready[0])) if ready else None,
        replica_statuses=[_replica_status(snapshot, replica) for replica in snapshot.own_replicas],
        conditions=[
            _condition(cache, kind, verdict, timestamp(snapshot.taken)) for kind, verdict in verdicts.items()
        ],
    )


def _obstacle(snapshot: Snapshot, refusal: str | None) -> Verdict | None:
    """What keeps daemon pods from being made."""
    if refusal:
        return Verdict(False, "CreateRefused", refusal)
    if snapshot.claim_is_stale:
        holders = ", ".join(pod.name for pod in (*snapshot.replicas, *snapshot.engines) if pod.node)
        message = f"the old claim {claim_name(snapshot.key.name)} must go first"
        return Verdict(
            False, "ClaimInUse", f"{message}; delete {holders} if that lasts" if holders else message
        )
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            message = f"{replica.name}: {replica.status.get('message', 'it has stopped')}"
            return Verdict(False, replica.status.get("reason", "Finished"), message)
    return None


def _shortfall(snapshot: Snapshot, cache: WeightCache, obstacle: Verdict | None) -> Verdict | None:
    have, wanted = len(snapshot.current_replicas), cache.spec.replicas
    if wanted == 0:
        return Verdict(False, "ScaledToZero", "spec.replicas is 0")
    if have == wanted:
        return None
    return obstacle or Verdict(False, "Progressing", f"{have} of {wanted} daemon pods run the current spec")


def _of_all(replicas: list[Replica], kind: str, shortfall: Verdict | None) -> Verdict:
    verdicts = [replica_verdict(replica, kind) for replica in replicas]
    unmet = next((verdict for verdict in verdicts if not verdict.holds), shortfall)
    if unmet or len(verdicts) == 1:
        return unmet or verdicts[0]
    return Verdict(True, verdicts[0].reason, f"true of all {len(verdicts)} replicas")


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


def _replica_status(snapshot: Snapshot, replica: Replica) -> ReplicaStatus:
    keeper = replica.keeper or pb.Status()
    return ReplicaStatus(
        pod=replica.name,
        node=replica.node,
        stage=keeper.stage or None,
        stage_times=[
            StageTime(stage=each.stage, milliseconds=round(each.seconds * 1000))
            for each in keeper.stage_times
        ]
        or None,
        engine=keeper.config.engine or None,
        transport=keeper.config.transport or None,
        revision=keeper.config.revision or None,
        gpus=replica.gpus or None,
        engine_pods=len(snapshot.engines_of(replica)),
    )
