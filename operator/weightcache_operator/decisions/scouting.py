"""Moves a replica whose node is too small for its engine, once a scout has found one that is not.

The engine is bound to that node for good, where with no label it would have gone to another.
"""

from collections.abc import Iterator

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete
from weightcache_operator.decisions.health import unschedulable
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.scout import scout_pod


def decide_scout(snapshot: Snapshot, cache: WeightCache, operator_image: str) -> Iterator[Action]:
    stuck = [(each, engine) for each in snapshot.live_replicas if (engine := _stuck_engine(snapshot, each))]
    if (scout := snapshot.scout) is None:
        for replica, engine in stuck[:1]:
            yield Create(scout_pod(cache, replica.body, engine.body, operator_image))
        return
    sent_for = scout.annotation(names.DAEMON_UID_ANNOTATION)
    if cramped := next((each for each, _ in stuck if each.uid == sent_for), None):
        # Once it has ended, the room that it found is free again.
        if scout.finished and scout.node not in (None, cramped.node):
            yield Delete(cramped.body, "Cramped", f"its engine does not fit there, and does on {scout.node}")
        return
    # The replica that takes the place of the one that has gone is to follow it.
    is_moving = all(at.uid != sent_for and at.created <= scout.created for at in snapshot.live_replicas)
    if not (scout.terminating or (scout.finished and is_moving)):
        yield Delete(scout.body, "Scouted", "no replica waits for its answer")


def _stuck_engine(snapshot: Snapshot, replica: Replica) -> EnginePod | None:
    """A scout cannot stand for a claim or a group of nodes. A pod that is ending or preempted makes room."""
    occupants = snapshot.occupants(replica)
    if len(occupants) != 1 or replica.gpu_claim or replica.label(names.GROUP_LABEL):
        return None
    (engine,) = occupants
    is_too_large = (why := unschedulable(engine)) and "Insufficient " in why.message
    can_move = engine.live and engine.will_be_made_again and not engine.status.get("nominatedNodeName")
    return engine if is_too_large and can_move else None
