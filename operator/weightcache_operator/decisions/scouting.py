"""Moves a replica whose node is too small for its engine, once a scout has found one that is not.

The engine is bound to that node for good, where with no label it would have gone to another.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete, Ensure, after
from weightcache_operator.decisions.health import unschedulable
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Pod, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.pods.gpus import template
from weightcache_operator.pods.scout import LONGEST_RUN_SECONDS, scout_pod

# From a scout's start until its answer is too old to follow.
_FRESH = timedelta(seconds=LONGEST_RUN_SECONDS + 60)
# Each move costs a load, and the scheduler may overrule a scout every time.
_BETWEEN_MOVES = timedelta(hours=1)


def decide_scout(snapshot: Snapshot, cache: WeightCache, installation: Installation) -> Iterator[Action]:
    stuck = [(at, engine) for at in snapshot.current_replicas if (engine := _stuck_engine(snapshot, at))]
    if (scout := snapshot.scout) is None:
        for replica, engine in stuck[:1]:
            whole = cache.completed_by(asked := snapshot.asked_for(replica))
            if replica.gpu_claim:
                yield Ensure(template(whole, installation.device_class, asked))
            yield Create(scout_pod(whole, replica.body, engine.body, installation.operator_image, asked))
        return
    if scout.terminating:
        return
    sent_for = scout.annotation(names.DAEMON_UID_ANNOTATION)
    cramped = next((each for each, _ in stuck if each.uid == sent_for), None)
    done = Delete(scout.body, "Scouted", "no replica waits for its answer")
    if cramped and (node := _answer(scout)) not in (None, cramped.node):
        yield Delete(cramped.body, "Cramped", f"its engine does not fit there, and does on {node}")
    elif scout.finished and (cramped or scouted_node(snapshot)):
        started = datetime.fromisoformat(scout.status.get("startTime") or scout.created)
        yield after((started + _FRESH - snapshot.taken).total_seconds(), done)
    elif not cramped:
        yield done


def scouted_node(snapshot: Snapshot) -> str | None:
    """For the replica that takes the place of the one that has gone."""
    if (scout := snapshot.scout) is None:
        return None
    sent_for = scout.annotation(names.DAEMON_UID_ANNOTATION)
    is_moving = not any(
        each.uid == sent_for or each.annotation(names.SCOUT_ANNOTATION) == scout.uid
        for each in snapshot.live_replicas
    )
    return _answer(scout) if is_moving else None


def _answer(scout: Pod) -> str | None:
    """Only once it has ended is the room that it found free again. A mesh's proxy makes its pod fail."""
    ours = (at for at in scout.status.get("containerStatuses", ()) if at["name"].startswith(names.OUR_PREFIX))
    statuses = {each["state"].get("terminated", {}).get("exitCode") for each in ours}
    return scout.node if scout.finished and statuses == {0} else None


def _stuck_engine(snapshot: Snapshot, replica: Replica) -> EnginePod | None:
    """No scout can stand for a group, and a target's replica is made again only if a pod asks for it."""
    occupants = snapshot.occupants(replica)
    is_wanted = snapshot.asked_for(replica) or not replica.annotation(names.ASKED_ANNOTATION)
    has_moved = replica.annotation(names.SCOUT_ANNOTATION) and replica.age(snapshot.taken) < _BETWEEN_MOVES
    if len(occupants) != 1 or not is_wanted or replica.label(names.GROUP_LABEL) or has_moved:
        return None
    (engine,) = occupants
    is_too_large = (why := unschedulable(engine)) and "Insufficient " in why.message
    must_stay = engine.status.get("nominatedNodeName") or engine.annotation(names.PINNED_ANNOTATION)
    # A move deletes the pod, which a Job would count as a failure.
    return engine if is_too_large and engine.live and engine.workload and not must_stay else None
