"""The Events that a change of a WeightCache's status calls for."""

from collections.abc import Iterator
from typing import NamedTuple

from weightcache.protocol.status import ConditionType, Placed, Untuned
from weightcache_operator.api.spec import Workload
from weightcache_operator.api.status import ReplicaStatus, Status
from weightcache_operator.decisions.memory import MEMORY_RESERVED, PASSING_REASONS

_STEPS = (ConditionType.WEIGHTS_LOADED, ConditionType.AUTOTUNED, ConditionType.WORKSPACE_RELEASED)


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False
    # It is told here too.
    workload: Workload | None = None


def decide_events(before: Status, after: Status) -> Iterator[Event]:
    """From the two statuses alone, so that a stage which came and went between them is still told."""
    earlier = {each.type: each.reason for each in before.conditions}
    now = {each.type: each for each in after.conditions}
    ready = now[ConditionType.READY]
    is_degraded = now[ConditionType.DEGRADED].status == "True"

    told = {replica.pod: replica for replica in before.replica_statuses}
    for news in (_ended_stages, _placement, _restarts):
        for replica in after.replica_statuses:
            yield from news(told.get(replica.pod, ReplicaStatus(pod=replica.pod)), replica)
    memory = now.get(MEMORY_RESERVED)
    if memory and memory.reason not in (earlier.get(MEMORY_RESERVED), *PASSING_REASONS):
        is_short = memory.status != "True"
        yield Event(memory.reason if is_short else MEMORY_RESERVED, memory.message, is_short)
    for step in (now[kind] for kind in _STEPS if now[kind].reason != earlier.get(kind)):
        is_untuned = step.type == ConditionType.AUTOTUNED and step.reason in Untuned.ALL
        if step.status == "True":
            yield Event(step.type, step.message)
        elif is_untuned and step.reason != ready.reason:
            yield Event("NotAutotuned", f"{step.reason}: {step.message}", step.reason in Untuned.FAILURES)
    if ready.reason != earlier.get(ready.type):
        yield Event(ready.reason, ready.message, is_degraded and ready.status != "True")
    known = {(each.workload, each.reason) for each in before.failing_engines or ()}
    for each in after.failing_engines or ():
        if (each.workload, each.reason) not in known:
            yield Event(each.reason, f"{each.pod}: {each.message}", True, each.workload)


def _ended_stages(before: ReplicaStatus, after: ReplicaStatus) -> Iterator[Event]:
    if ended := [each for each in after.stage_times or () if each not in (before.stage_times or ())]:
        times = ", ".join(f"{each.stage} took {each.milliseconds / 1000:.2f} s" for each in ended)
        yield Event("StageEnded", f"{after.pod}: {times}")


def _placement(before: ReplicaStatus, after: ReplicaStatus) -> Iterator[Event]:
    if (placed := after.placement) and placed != before.placement:
        has_failed = placed.reason in (Placed.BLOCKED, Placed.ROLLED_BACK)
        yield Event("Placed", f"{after.pod}: {placed.reason}: {placed.message}", has_failed)


def _restarts(before: ReplicaStatus, after: ReplicaStatus) -> Iterator[Event]:
    for cause, count in (after.engine_restarts or {}).items():
        if count > (before.engine_restarts or {}).get(cause, 0):
            message = f"{cause}: an engine of {after.pod} has restarted in place, {count} in all"
            yield Event("EngineRestarted", message, True)
