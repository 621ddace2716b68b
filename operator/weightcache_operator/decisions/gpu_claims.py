"""Which ResourceClaims to make, to use again and to remove."""

from collections.abc import Iterator

from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete
from weightcache_operator.decisions.snapshot import Snapshot, is_going
from weightcache_operator.pods import gpus
from weightcache_operator.pods.ownership import controller_uid


def decide_gpu_claims(
    snapshot: Snapshot, cache: WeightCache, new: list[int], device_class: str
) -> Iterator[Action]:
    """`new` are the indices of the replicas that are about to be made."""
    indices = [*new, *(replica.index for replica in snapshot.current_replicas)]
    wanted = [name for index in indices for name in _claim_names(cache, index)]
    used = {replica.claim for replica in snapshot.replicas}
    for name, claim in snapshot.gpu_claims.items():
        if name not in wanted and name not in used and not is_going(claim):
            yield Delete(claim, "Unused", "its daemon pod is gone")
    for name in wanted:
        if name not in snapshot.gpu_claims:
            yield Create(gpus.claim(cache, name, device_class))


def claims_are_free(snapshot: Snapshot, cache: WeightCache, index: int) -> bool:
    """Not while an engine still holds one, which would tie a new daemon pod to that engine's node."""
    names = _claim_names(cache, index)
    held = {engine.claim for engine in snapshot.engines if engine.node and not engine.finished}
    claims = filter(None, map(snapshot.gpu_claims.get, names))
    return held.isdisjoint(names) and all(_is_reusable(each, cache) for each in claims)


def _claim_names(cache: WeightCache, index: int) -> list[str]:
    return [gpus.claim_name(cache.metadata.name, index, rank) for rank in range(cache.spec.nodes)]


def _is_reusable(claim: Object, cache: WeightCache) -> bool:
    is_ours = controller_uid(claim) == cache.metadata.uid
    return is_ours and not is_going(claim) and gpus.count_of(claim) == cache.spec.gpus
