"""The Events that a change of a WeightCache's status calls for."""

from collections.abc import Iterator
from typing import NamedTuple

from weightcache.protocol.status import ConditionType, Placed, Untuned
from weightcache_operator.api.spec import Workload
from weightcache_operator.api.types import Status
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

    told = {replica.pod: replica.stage_times or [] for replica in before.replica_statuses}
    for replica in after.replica_statuses:
        ended = [each for each in replica.stage_times or () if each not in told.get(replica.pod, ())]
        if ended:
            times = ", ".join(f"{each.stage} took {each.milliseconds / 1000:.2f} s" for each in ended)
            yield Event("StageEnded", f"{replica.pod}: {times}")
    yield from _placements(before, after)
    yield from _restarts(before, after)
    memory = now.get(MEMORY_RESERVED)
    if memory and memory.reason not in (earlier.get(MEMORY_RESERVED), *PASSING_REASONS):
        is_short = memory.status != "True"
        yield Event(memory.reason if is_short else MEMORY_RESERVED, memory.message, is_short)
    for step in map(now.__getitem__, _STEPS):
        if step.reason != earlier.get(step.type):
            if step.status == "True":
                yield Event(step.type, step.message)
            elif (
                step.type == ConditionType.AUTOTUNED
                and step.reason in Untuned.ALL
                and step.reason != ready.reason
            ):
                yield Event("NotAutotuned", f"{step.reason}: {step.message}", step.reason in Untuned.FAILURES)
    if ready.reason != earlier.get(ready.type):
        yield Event(ready.reason, ready.message, is_degraded and ready.status != "True")
    known = {(each.workload, each.reason) for each in before.failing_engines or ()}
    for each in after.failing_engines or ():
        if (each.workload, each.reason) not in known:
            yield Event(each.reason, f"{each.pod}: {each.message}", True, each.workload)


def _placements(before: Status, after: Status) -> Iterator[Event]:
    told = {replica.pod: replica.placement for replica in before.replica_statuses}
    for replica in after.replica_statuses:
        if (placed := replica.placement) and placed != told.get(replica.pod):
            has_failed = placed.reason in (Placed.BLOCKED, Placed.ROLLED_BACK)
            yield Event("Placed", f"{replica.pod}: {placed.reason}: {placed.message}", has_failed)


def _restarts(before: Status, after: Status) -> Iterator[Event]:
    told = {replica.pod: replica.engine_restarts or {} for replica in before.replica_statuses}
    for replica in after.replica_statuses:
        for cause, count in (replica.engine_restarts or {}).items():
            if count > told.get(replica.pod, {}).get(cause, 0):
                message = f"{cause}: an engine of {replica.pod} has restarted in place, {count} in all"
                yield Event("EngineRestarted", message, True)
