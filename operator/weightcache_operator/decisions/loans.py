"""A successor that starts on a full GPU, in memory that its predecessor lends it."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from weightcache_operator.decisions.actions import Action, Retag
from weightcache_operator.decisions.health import engine_failure
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.invocations import asks_for_room

# The lender has less KV cache and no standby meanwhile. A Deployment gives up on progress as soon.
LONGEST_START = timedelta(minutes=10)
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# No user would choose this value, so ours can be told from theirs.
_GOES_FIRST = "-7480"


def borrows(successor: EnginePod, predecessor: EnginePod, replica: Replica) -> bool:
    if not (replica.keeper and replica.keeper.has_lender and successor.rolls_with(predecessor)):
        return False
    is_later = successor.gated or successor.created >= predecessor.created
    return is_later and asks_for_room(successor.body) and predecessor.live and predecessor.holds("Ready")


def seconds_left(borrower: EnginePod, now: datetime) -> float:
    started = datetime.fromisoformat(borrower.status.get("startTime") or now.isoformat())
    return (started + LONGEST_START - now).total_seconds()


def why_to_end(borrower: EnginePod, now: datetime) -> str | None:
    """Each further try would take the lender's memory again."""
    if failure := engine_failure(borrower):
        return f"it has failed beside the pod that it replaces ({failure.message})"
    if seconds_left(borrower, now) <= 0:
        return f"it is not ready after {LONGEST_START.seconds} s beside the pod that it replaces"
    return None


def order_deletion(engine: EnginePod, neighbours: list[EnginePod], replica: Replica) -> Iterator[Action]:
    """If its ReplicaSet ended another pod first, one GPU would have two engines and another none."""
    is_replaced = any(each.holds("ContainersReady") and borrows(each, engine, replica) for each in neighbours)
    if engine.annotation(_DELETION_COST) == (None if is_replaced else _GOES_FIRST):
        yield Retag(engine, {_DELETION_COST: _GOES_FIRST if is_replaced else None})
