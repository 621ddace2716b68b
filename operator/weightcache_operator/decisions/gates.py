"""What an engine pod's readiness gate says."""

from collections.abc import Iterator

from weightcache.protocol.status import ConditionType
from weightcache_operator.api.names import ENGINE_ANNOTATION, READINESS_GATE
from weightcache_operator.decisions.actions import SetGate, Verdict
from weightcache_operator.decisions.health import engine_failure, replica_verdict
from weightcache_operator.decisions.views import EnginePod, Replica


def follow(engine: EnginePod, replica: Replica) -> Iterator[SetGate]:
    """An open gate stays open: mapped weights outlive a restart of the keeper."""
    if engine.holds(READINESS_GATE):
        return
    verdict = replica_verdict(replica, ConditionType.READY)
    if verdict.holds and engine.annotation(ENGINE_ANNOTATION) and not engine.holds("ContainersReady"):
        starting = Verdict(
            False, "EngineStarting", "the weights are ready, and the engine tunes and warms up"
        )
        verdict = engine_failure(engine) or starting
    yield from _set(engine, verdict)


def hold(engine: EnginePod, reason: str, message: str) -> Iterator[SetGate]:
    return _set(engine, Verdict(False, reason, message))


def _set(engine: EnginePod, verdict: Verdict) -> Iterator[SetGate]:
    gate = engine.condition(READINESS_GATE)
    if verdict != Verdict(engine.holds(READINESS_GATE), gate.get("reason", ""), gate.get("message", "")):
        yield SetGate(engine, verdict)
