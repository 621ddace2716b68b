"""Which replicas may go: those that are one too many, and those that run an old spec."""

from weightcache_operator.api.names import KEEPER_CONTAINER, SIDECAR_CONTAINER
from weightcache_operator.api.status import Replacing
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.misses import objection


def is_serving(snapshot: Snapshot, replica: Replica) -> bool:
    """By anyone's word, so that a keeper which the operator cannot hear is not taken for broken."""
    return replica.ready or any(pod.holds("Ready") for pod in (replica, *snapshot.engines_of(replica)))


def surplus(snapshot: Snapshot, cache: WeightCache) -> list[Replica]:
    """The least used."""
    current = {each.uid for each in snapshot.current_replicas}

    def worth(replica: Replica) -> tuple[int, ...]:
        engines = snapshot.engines_of(replica)
        serving = sum(engine.holds("Ready") for engine in engines)
        return serving, len(engines), is_serving(snapshot, replica), replica.uid in current, -replica.index

    live = [replica for replica in snapshot.own_replicas if replica.live]
    return sorted(live, key=worth)[: max(len(live) - cache.spec.replicas, 0)]


def due_for_replacement(snapshot: Snapshot, cache: WeightCache) -> list[Replica]:
    """Broken ones go at once. Serving ones go singly and while all else is well, so a bad spec costs one."""
    outdated = [each for each in snapshot.outdated_replicas if each.will_be_made_again]
    broken = [each for each in outdated if not is_serving(snapshot, each)]
    if broken or awaited(snapshot, cache):
        return broken
    step = _open_step(snapshot, cache)
    turn = step and step.pod
    return sorted(outdated, key=lambda each: (each.name != turn, len(snapshot.engines_of(each))))[:1]


def next_step(snapshot: Snapshot, cache: WeightCache) -> Replacing | None:
    """Somebody else makes a sidecar's successor, and may fail to, so status must remember each eviction."""
    if not (cache.spec.in_engine_pod and snapshot.outdated_replicas):
        return None
    if step := _open_step(snapshot, cache):
        return step
    newest = max(each.created for each in snapshot.own_replicas)
    due = (each for each in due_for_replacement(snapshot, cache) if is_serving(snapshot, each))
    return next((Replacing(pod=each.name, newer_than=newest) for each in due), None)


def _open_step(snapshot: Snapshot, cache: WeightCache) -> Replacing | None:
    step = cache.status.replacing
    return step if step and all(each.created <= step.newer_than for each in snapshot.own_replicas) else None


def _misfit(snapshot: Snapshot, cache: WeightCache) -> str | None:
    """An evicted engine's replacement would be refused or would miss, so wait for a pod that fits."""
    if not cache.spec.dialect:
        return None
    old_images = {image for each in snapshot.outdated_replicas for image in _keeper_images(each)}
    old_images.discard(cache.spec.engine.image)

    def problem_of(engine: EnginePod) -> str | None:
        if any(each.get("image") in old_images for each in engine.body["spec"]["containers"]):
            return f"the image is not {cache.spec.engine.image}, and the versions must agree"
        return objection(engine.body, cache)

    if any(each.waiting and not problem_of(each) for each in snapshot.engines):
        return None
    for replica in snapshot.outdated_replicas:
        for engine in snapshot.engines_of(replica):
            if problem := problem_of(engine):
                return f"engine pods that fit it, as for {engine.name} {problem}"
    return None


def _keeper_images(replica: Replica) -> list[str]:
    spec = replica.body["spec"]
    containers = (*spec.get("initContainers", ()), *spec["containers"])
    return [each["image"] for each in containers if each["name"] in (KEEPER_CONTAINER, SIDECAR_CONTAINER)]


def awaited(snapshot: Snapshot, cache: WeightCache) -> str | None:
    """What the next step of a rollout waits for."""
    checks = (_going_replica, _unready_pod, _waiting_engine, _misfit, _missing_successor, _missing_replica)
    return first_finding(checks, snapshot, cache)


def _going_replica(snapshot: Snapshot, cache: WeightCache) -> str | None:
    return next((f"{each.name} to go" for each in snapshot.own_replicas if not each.live), None)


def _unready_pod(snapshot: Snapshot, cache: WeightCache) -> str | None:
    for replica in snapshot.current_replicas:
        if not replica.ready:
            return f"{replica.name} to be ready"
        for engine in snapshot.engines_of(replica):
            if not engine.holds("Ready"):
                return f"{engine.name} to be ready"
    return None


def _waiting_engine(snapshot: Snapshot, cache: WeightCache) -> str | None:
    """An empty replica beside a waiting engine may be one that no engine can use."""
    has_room = cache.spec.in_engine_pod or not all(map(snapshot.engines_of, snapshot.current_replicas))
    return next((f"{each.name} to start" for each in snapshot.engines if has_room and each.waiting), None)


def _missing_successor(snapshot: Snapshot, cache: WeightCache) -> str | None:
    if (step := _open_step(snapshot, cache)) and all(each.name != step.pod for each in snapshot.own_replicas):
        return f"a successor to {step.pod}; see the Events of its ReplicaSet or StatefulSet"
    return None


def _missing_replica(snapshot: Snapshot, cache: WeightCache) -> str | None:
    is_short = not cache.spec.in_engine_pod and len(snapshot.own_replicas) < cache.spec.replicas
    return "a new daemon pod" if is_short else None
