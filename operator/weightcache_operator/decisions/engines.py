"""Where engine pods go, when they may take traffic, and when they must leave."""

from collections.abc import Iterator
from datetime import datetime

from weightcache_operator.api import names
from weightcache_operator.decisions import loans
from weightcache_operator.decisions.actions import Action, Delete, Evict, Retag, Wake
from weightcache_operator.decisions.binding import Binder, is_worker, miswiring, remake
from weightcache_operator.decisions.gates import follow, hold
from weightcache_operator.decisions.groups import place_worker
from weightcache_operator.decisions.health import LONGEST_START, lacks_room, seconds_to_start
from weightcache_operator.decisions.image_volumes import confirming_image_volumes
from weightcache_operator.decisions.rollout import move_engines
from weightcache_operator.decisions.routes import NO_ROUTE, no_route
from weightcache_operator.decisions.sidecars import start_sidecars, tend_sidecars
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.upgrades import is_untried_guest
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.installation import Installation

_MARGIN_SECONDS = 20  # more than the longest pause between two tries
_USUAL_GRACE_SECONDS = 30
_LONGEST_GRACE_SECONDS = 300


def decide_engines(snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    replicas = {replica.uid: replica for replica in snapshot.replicas}
    for engine in snapshot.engines:
        if not engine.live or engine.gated:
            continue
        replica = replicas.get(engine.daemon_uid or "")
        if replica and replica.live and not replica.evicted_by_kubelet:
            yield from _tend(engine, replica, snapshot)
        elif engine.daemon_uid:
            yield _remove(engine, replica, snapshot)
        else:
            message = f"the scheduling gate {names.SCHEDULING_GATE} was removed by hand; make the pod again"
            yield from hold(engine, "NotBound", message)
    placing = _place([each for each in snapshot.engines if each.waiting], snapshot, installation)
    yield from confirming_image_volumes(placing, snapshot, installation)
    yield from tend_sidecars(snapshot)
    if snapshot.cache:
        yield from move_engines(snapshot, snapshot.cache)


def _tend(engine: EnginePod, replica: Replica, snapshot: Snapshot) -> Iterator[Action]:
    neighbours, now = list(filter(engine.rolls_with, snapshot.engines_of(replica))), snapshot.taken
    if found := _why_it_cannot_stay(engine, neighbours, replica, snapshot):
        problem, cause = found
        yield Retag(replica, {names.CROWDED_ANNOTATION: engine.template, names.CAUSE_ANNOTATION: cause})
        yield from remake(engine, snapshot, problem)
        return
    is_starting = not engine.holds("ContainersReady")
    if is_starting and 0 < (left := seconds_to_start(engine, replica, now)) < LONGEST_START.seconds:
        yield Wake(left)
    yield from follow(engine, replica)
    yield from loans.order_deletion(engine, neighbours, replica)


def _why_it_cannot_stay(
    engine: EnginePod, neighbours: list[EnginePod], replica: Replica, snapshot: Snapshot
) -> tuple[str, str | None] | None:
    """Only a try shows whether a node or a GPU has room for two, and a pod cannot be bound again."""
    if neighbours and lacks_room(engine):
        return "its node has no room for it beside the pod that it replaces", None
    is_on_trial = not engine.holds(names.READINESS_GATE) and (
        is_untried_guest(snapshot, engine, replica)
        or any(loans.borrows(engine, at, replica) for at in neighbours)
    )
    if is_on_trial and (failure := loans.why_to_end(engine, replica, snapshot.taken)):
        problem = f"it has failed beside the pod that it replaces ({failure.message})"
        return problem, f"{failure.reason}: {failure.message}"
    return None


def _place(waiting: list[EnginePod], snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    cache, name = snapshot.cache, snapshot.key.name
    if cache is None:
        message = f"there is no WeightCache {name} in this namespace; create it, or mend the label"
        # For `auto` it is being made.
        for engine in (each for each in waiting if not (snapshot.target and each.label(names.OWNER_LABEL))):
            yield from hold(engine, "NoCache", message)
        return
    wired = []
    for engine in waiting:
        if (spec := snapshot.spec_for(engine)) and (problem := no_route(snapshot, spec)):
            yield from hold(engine, NO_ROUTE, problem)
        elif problem := miswiring(snapshot, engine):
            yield from remake(engine, snapshot, problem)
        else:
            wired.append(engine)
    if cache.spec.in_engine_pod:
        yield from start_sidecars(snapshot, cache, wired, installation.device_class)
    elif wired:
        yield from Binder(snapshot, cache).actions
        for engine in wired:
            if is_worker(snapshot, engine) and (spec := snapshot.spec_for(engine)):
                yield from place_worker(snapshot, spec, engine)


def _remove(engine: EnginePod, replica: Replica | None, snapshot: Snapshot) -> Action:
    """A budget can hold an engine back only while its GPUs are still reserved."""
    own = engine.body["spec"].get("terminationGracePeriodSeconds", _USUAL_GRACE_SECONDS)
    has_ended = replica and (replica.finished or replica.forced_out or replica.evicted_by_kubelet)
    if replica is None or has_ended or snapshot.is_lost(replica):
        message = "its daemon pod has gone, and with it any GPUs' reservation"
        return Delete(engine.body, "ReplicaGone", message, min(own, _USUAL_GRACE_SECONDS))
    end = datetime.fromisoformat(replica.body["metadata"]["deletionTimestamp"])
    left = int((end - snapshot.taken).total_seconds()) - _MARGIN_SECONDS
    grace = min(own, max(left, 1))
    if left <= min(own, _LONGEST_GRACE_SECONDS) + _MARGIN_SECONDS:
        return Delete(engine.body, "ReplicaGone", "its daemon pod can wait for it no longer", grace)
    message = "its daemon pod is going, and with it any GPUs' reservation"
    if not engine.holds("Ready"):  # a budget would hold it back, though it serves nobody
        return Delete(engine.body, "ReplicaGone", message, grace)
    return Evict(engine, "ReplicaGone", message, grace)
