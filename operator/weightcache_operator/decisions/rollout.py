"""When a replica that runs an old spec may go."""

from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.pods import Replica
from weightcache_operator.decisions.snapshot import Snapshot


def is_serving(snapshot: Snapshot, replica: Replica) -> bool:
    """By anyone's word, so that a keeper which the operator cannot hear is not taken for broken."""
    return replica.ready or any(pod.holds("Ready") for pod in (replica, *snapshot.engines_of(replica)))


def due_for_replacement(snapshot: Snapshot, cache: WeightCache) -> list[Replica]:
    """Broken ones go at once. Serving ones go singly and while all else is well, so a bad spec costs one."""
    outdated = [each for each in snapshot.outdated_replicas if each.will_be_made_again]
    broken = [each for each in outdated if not is_serving(snapshot, each)]
    if broken or awaited(snapshot, cache):
        return broken
    return sorted(outdated, key=lambda each: len(snapshot.engines_of(each)))[:1]


def awaited(snapshot: Snapshot, cache: WeightCache) -> str | None:
    """What the next step of a rollout waits for."""
    for replica in snapshot.own_replicas:
        if not replica.live:
            return f"{replica.name} to go"
    for replica in snapshot.current_replicas:
        for pod in (*[replica] * (not replica.ready), *snapshot.engines_of(replica)):
            if pod is replica or not pod.holds("Ready"):
                return f"{pod.name} to be ready"
    if cache.spec.in_engine_pod:
        return next((f"{each.name} to start" for each in snapshot.engines if each.live and each.gated), None)
    return "a new daemon pod" if len(snapshot.own_replicas) < cache.spec.replicas else None
