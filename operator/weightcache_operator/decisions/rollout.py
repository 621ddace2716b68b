"""How engines leave the replicas of an old spec. Their workloads replace them, and we evict none."""

from collections.abc import Iterator

from weightcache_operator.api import names
from weightcache_operator.api.spec import Workload
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Remake, Restart
from weightcache_operator.decisions.health import has_missed, lacks_room
from weightcache_operator.decisions.matching import has_served, lacks_group, serves_otherwise, suitable
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.wiring import spec_hash
from weightcache_operator.pods.workloads import revision_of


def is_serving(snapshot: Snapshot, replica: Replica) -> bool:
    """By anyone's word, so that a keeper which the operator cannot hear is not taken for broken."""
    return replica.ready or any(pod.holds("Ready") for pod in (replica, *snapshot.engines_of(replica)))


def awaits_room(snapshot: Snapshot, replica: Replica) -> bool:
    return any(map(lacks_room, snapshot.pods_of(replica)))


def has_exceeded_quota(snapshot: Snapshot) -> bool:
    """At the last try to make a daemon pod."""
    said = snapshot.cache.status.conditions if snapshot.cache else ()
    return any(each.reason == "CreateRefused" and "exceeded quota" in each.message for each in said)


def surplus(snapshot: Snapshot, cache: WeightCache) -> list[Replica]:
    """The least used, after the user has lowered the number of replicas."""

    def worth(replica: Replica) -> tuple[int, ...]:
        engines = snapshot.engines_of(replica)
        serving = sum(engine.holds("Ready") for engine in engines)
        is_current = snapshot.is_current(replica)
        return serving, len(engines), is_serving(snapshot, replica), is_current, -replica.index

    live, wanted = _counted(snapshot), cache.spec.replicas
    extra = min(sum(bool(each.annotation(names.EXTRA_ANNOTATION)) for each in live), wanted)
    count = 0 if cache.spec.target_ref else max(len(live) - wanted - extra, 0)
    return sorted(live, key=worth)[:count] if count else []


def headroom(snapshot: Snapshot, cache: WeightCache) -> int:
    """How many more replicas a cache with no target may have for a while."""
    return 2 * cache.spec.replicas - len(_counted(snapshot))


def _counted(snapshot: Snapshot) -> list[Replica]:
    """Those that were made for a target were never among the spec's number."""
    return [each for each in snapshot.live_replicas if not each.annotation(names.ASKED_ANNOTATION)]


def is_unproven(snapshot: Snapshot, engine: EnginePod, outdated: Replica) -> bool:
    """Nothing like it has ever served there, so it may have been written for the new spec."""
    is_trying = engine.template and not engine.holds("Ready") and not snapshot.has_current_spec(outdated)
    return bool(is_trying) and not has_served(snapshot, engine, outdated)


def move_engines(snapshot: Snapshot, cache: WeightCache) -> Iterator[Action]:
    due: dict[Workload, list[EnginePod]] = {}
    for replica in snapshot.outdated_replicas:
        for engine in snapshot.engines_of(replica):
            is_on_trial = is_unproven(snapshot, engine, replica) and not cache.spec.in_engine_pod
            has_sidecar = cache.spec.in_engine_pod and engine.will_be_made_again
            if (is_on_trial or has_sidecar) and has_missed(engine):
                yield Remake(engine, "it has missed, and its WeightCache's spec has changed since")
            elif has_sidecar and not is_serving(snapshot, replica):
                yield Remake(engine, "its WeightCache's spec has changed")
            elif not engine.workload or _obstacle(snapshot, cache, engine):
                continue
            elif is_on_trial:
                yield Remake(engine, "it has not started on its replica, and one of the new spec is ready")
            elif has_missed(engine) or not serves_otherwise(snapshot, engine, replica):
                due.setdefault(engine.workload, []).append(engine)
    wanted = spec_hash(cache.spec)
    for workload, engines in due.items():
        pods = [each for each in snapshot.engines if each.live and each.workload == workload]
        is_rolling = len({revision_of(each.body) for each in pods}) > 1
        # A sidecar's typo stalls its rollout, and the mend must not wait for that to end.
        if is_rolling and not cache.spec.in_engine_pod:
            continue
        if all(each.annotation(names.MOVING_ANNOTATION) != wanted for each in engines):
            yield Restart(workload, tuple(engines), wanted)


def awaited(snapshot: Snapshot, cache: WeightCache) -> str | None:
    """What keeps the replicas of an old spec."""
    for replica in snapshot.outdated_replicas:
        for engine in snapshot.engines_of(replica):
            is_users_turn = engine.workload and serves_otherwise(snapshot, engine, replica)
            obstacle = _obstacle(snapshot, cache, engine)
            # A target's new replica comes only with a new pod.
            if obstacle and not (is_users_turn and cache.spec.target_ref == engine.workload):
                return obstacle
            if is_users_turn:
                return f"you to update or restart {engine.workload}, as it may name the old model or engine"
            if engine.workload:
                return f"a rollout of {engine.workload} to replace {engine.name}"
            return f"{engine.name} to end or to be deleted, as it has no workload that could be restarted"
    return next((f"{each.name} to go" for each in snapshot.outdated_replicas), None)


def _obstacle(snapshot: Snapshot, cache: WeightCache, engine: EnginePod) -> str | None:
    """To a restart, for which the new spec must have proved itself."""
    if lacks_group(snapshot, engine):
        return f"a LeaderWorkerSet to take the place of {engine.name}, as the cache spans several nodes"
    if cache.spec.target_ref not in (None, engine.workload):
        return f"{engine.name} to go, as it is not of {cache.spec.target_ref}"
    if snapshot.spec_for(engine) is None:
        return f"you to restart {engine.workload}, as only a new pod can show what its replica needs"
    if cache.spec.in_engine_pod:
        return None
    new = [each for each in suitable(snapshot, engine) if snapshot.is_current(each)]
    if any(each.ready for each in new):
        return next((f"{each.name} to be ready" for each in new if each.node and not each.ready), None)
    if any(awaits_room(snapshot, each) for each in new):
        return (
            "room for a replica of the new spec; add a GPU, or delete an old daemon pod, "
            "which stops its engines"
        )
    return "a replica of the new spec to be ready"
