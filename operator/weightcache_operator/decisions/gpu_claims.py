"""Which ResourceClaims to make, to use again and to remove."""

from collections.abc import Iterator, Mapping

from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.pods import gpus
from weightcache_operator.pods.ownership import controller_uid, is_going


def decide_gpu_claims(
    snapshot: Snapshot, caches: Mapping[int, WeightCache], device_class: str
) -> Iterator[Action]:
    """`caches` has the completed spec of each replica that is current or about to be made, by its index."""
    wanted = {name: cache for index, cache in caches.items() for name in _claim_names(cache, index)}
    used = {replica.gpu_claim for replica in snapshot.replicas}
    for name, claim in snapshot.gpu_claims.items():
        if name not in wanted and name not in used and not is_going(claim):
            yield Delete(claim, "Unused", "its daemon pod is gone")
    for name, cache in wanted.items():
        if name not in snapshot.gpu_claims:
            yield Create(gpus.claim(cache, name, device_class))


def claims_are_free(snapshot: Snapshot, cache: WeightCache, index: int) -> bool:
    """Not while an engine still holds one, which would tie a new daemon pod to that engine's node."""
    names = _claim_names(cache, index)
    held = {engine.gpu_claim for engine in snapshot.engines if engine.node and not engine.finished}
    claims = filter(None, map(snapshot.gpu_claims.get, names))
    return held.isdisjoint(names) and all(_is_reusable(each, cache) for each in claims)


def _claim_names(cache: WeightCache, index: int) -> list[str]:
    ranks = range(cache.spec.nodes if cache.spec.gpus else 0)
    return [gpus.claim_name(cache.metadata.name, index, rank) for rank in ranks]


def _is_reusable(claim: Object, cache: WeightCache) -> bool:
    is_ours = controller_uid(claim) == cache.metadata.uid
    return is_ours and not is_going(claim) and gpus.count_of(claim) == cache.spec.gpus
