"""Which ResourceClaims to make, to use again and to remove."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from weightcache_operator.api.asked import Asked
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.pods import gpus
from weightcache_operator.pods.ownership import controller_uid, is_going


@dataclass(frozen=True)
class GpuClaims:
    snapshot: Snapshot
    cache: WeightCache
    device_class: str

    def decide(self, replicas: Mapping[int, Asked | None]) -> Iterator[Action]:
        """`replicas` has what is asked of each one that is current or about to be made, by its index."""
        wanted = {name: claim for each in replicas.items() for name, claim in self._wanted(*each).items()}
        used = {replica.gpu_claim for replica in self.snapshot.replicas}
        for name, claim in self.snapshot.gpu_claims.items():
            if name not in wanted and name not in used and not is_going(claim):
                yield Delete(claim, "Unused", "its daemon pod is gone")
        yield from (Create(claim) for name, claim in wanted.items() if name not in self.snapshot.gpu_claims)

    def are_free(self, index: int, asked: Asked | None) -> bool:
        """Not while an engine still holds one, which would tie a new daemon pod to that engine's node."""
        wanted, present = self._wanted(index, asked), self.snapshot.gpu_claims
        held = {engine.gpu_claim for engine in self.snapshot.engines if engine.node and not engine.finished}
        is_reusable = (self._is_reusable(present[name], wanted[name]) for name in wanted.keys() & present)
        return held.isdisjoint(wanted) and all(is_reusable)

    def _wanted(self, index: int, asked: Asked | None) -> dict[str, Object]:
        whole = self.cache.completed_by(asked)
        ranks = range(whole.spec.nodes if self.snapshot.wiring(whole.spec).access is Access.DRA else 0)
        names = (gpus.claim_name(whole.metadata.name, index, rank) for rank in ranks)
        return {name: gpus.claim(whole, name, self.device_class, asked) for name in names}

    def _is_reusable(self, claim: Object, wanted: Object) -> bool:
        is_ours = controller_uid(claim) == self.cache.metadata.uid
        return is_ours and not is_going(claim) and claim["spec"] == wanted["spec"]
