"""The ways in which a cache's engine pods fail, or cannot be placed."""

from weightcache_operator.api.names import READINESS_GATE
from weightcache_operator.api.status import LISTED_FAILURES, EngineFailure
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.health import failure_of, failure_or_stall
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.pods.serve import with_volumes_named

# These end by themselves. A cache that has just come has not yet told its pods so.
_PASSING = (None, "NoReplica", "SlotFreeing", "NoCache")


def failing_engines(snapshot: Snapshot) -> list[EngineFailure]:
    """One pod stands for all of its workload's that have the same reason."""
    found: dict[tuple[object, str], EngineFailure] = {}
    for engine in sorted(snapshot.engines, key=lambda each: (each.created, each.name)):
        if engine.live and not engine.holds("Ready") and (why := _failure(snapshot, engine)):
            failure = EngineFailure(
                pod=engine.name, workload=engine.workload, reason=why.reason, message=why.message
            )
            found.setdefault((engine.workload, why.reason), failure)
    return list(found.values())[:LISTED_FAILURES]


def _failure(snapshot: Snapshot, engine: EnginePod) -> Verdict | None:
    replica = next((each for each in snapshot.replicas if each.uid == engine.daemon_uid), None)
    if replica is None:
        gate = engine.condition(READINESS_GATE)
        is_held = not engine.daemon_uid and gate.get("reason") not in _PASSING
        return Verdict(False, gate["reason"], gate.get("message", "")) if is_held else None
    if cause := failure_of(replica):
        said = with_volumes_named(cause.message, replica.body["spec"])
        return Verdict(False, cause.reason, f"its replica {replica.name} fails: {said}")
    return failure_or_stall(engine, replica, snapshot.taken)
