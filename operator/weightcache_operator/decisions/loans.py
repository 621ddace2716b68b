"""A successor that starts on a full GPU, in memory that its predecessor lends it."""

from collections.abc import Iterator
from datetime import datetime

from weightcache_operator.decisions.actions import Action, Retag, Verdict
from weightcache_operator.decisions.health import failure_or_stall, has_run, unschedulable
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.invocations import asks_for_room

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# No user would choose this value, so ours can be told from theirs.
_GOES_FIRST = "-7480"


def borrows(successor: EnginePod, predecessor: EnginePod, replica: Replica) -> bool:
    if not (replica.keeper and replica.keeper.has_lender and successor.rolls_with(predecessor)):
        return False
    is_later = successor.gated or successor.created >= predecessor.created
    return is_later and asks_for_room(successor.body) and predecessor.live and predecessor.holds("Ready")


def why_to_end(borrower: EnginePod, replica: Replica, now: datetime) -> Verdict | None:
    """Each further try would take the lender's memory again. One that cannot run yet has taken none."""
    return failure_or_stall(borrower, replica, now) if has_run(borrower) else unschedulable(borrower)


def order_deletion(engine: EnginePod, neighbours: list[EnginePod], replica: Replica) -> Iterator[Action]:
    """If its ReplicaSet ended another pod first, one GPU would have two engines and another none."""
    is_replaced = any(each.holds("ContainersReady") and borrows(each, engine, replica) for each in neighbours)
    if engine.annotation(_DELETION_COST) == (None if is_replaced else _GOES_FIRST):
        yield Retag(engine, {_DELETION_COST: _GOES_FIRST if is_replaced else None})
