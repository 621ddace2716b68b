"""Who has which place on a cache's replicas, as one reconcile hands places out."""

from collections import Counter
from collections.abc import Set

from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.health import failure_of
from weightcache_operator.decisions.rollout import surplus
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica


class Slots:
    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._limit = cache.spec.slots
        self._nodes = snapshot.nodes
        going = {each.uid for each in surplus(snapshot, cache)}
        # An engine may start before its replica is ready, so that its imports overlap the load.
        self.replicas = [
            each
            for each in snapshot.current_replicas
            if each.uid not in going and each.node in snapshot.nodes and (each.gpus or not cache.spec.gpus)
        ]
        self._staying = {each.uid: snapshot.engines_of(each) for each in self.replicas}
        self._leaving = Counter(
            each.uid for each in self.replicas for engine in snapshot.occupants(each) if engine.terminating
        )

    def objection(self, engine: EnginePod, replica: Replica, without: Set[str] = frozenset()) -> str | None:
        neighbours = (
            (other.body, self._nodes[str(each.node)])
            for each in self.replicas
            for other in self.staying(each)
            if other.uid not in without
        )
        return objection(engine.body, self._nodes[str(replica.node)], neighbours)

    def allowed(self, engine: EnginePod, without: Set[str] = frozenset()) -> list[Replica]:
        """A pod that nothing would make again is tied to the claim that it was admitted with."""
        tied = engine.claim and not engine.will_be_made_again
        return [
            each
            for each in self.replicas
            if not (tied and each.claim != engine.claim) and not self.objection(engine, each, without)
        ]

    def best(self, engine: EnginePod) -> list[Replica]:
        """Those with a slot that is free or being freed: the warm ones if there are any, the best first."""
        open_ = [each for each in self.allowed(engine) if self._has_room(len(self.staying(each)))]
        fittest = max(map(_fitness, open_), default=None)
        return sorted(
            (each for each in open_ if _fitness(each) == fittest),
            key=lambda each: (not self.is_free(each), len(self.staying(each)), each.index),
        )

    def is_free(self, replica: Replica) -> bool:
        return self._has_room(len(self.staying(replica)) + self._leaving[replica.uid])

    def staying(self, replica: Replica) -> list[EnginePod]:
        return self._staying[replica.uid]

    def give(self, replica: Replica, engine: EnginePod) -> None:
        self._staying[replica.uid].append(engine)

    def _has_room(self, taken: int) -> bool:
        return self._limit is None or taken < self._limit


def _fitness(replica: Replica) -> tuple[bool, bool]:
    return replica.ready, failure_of(replica) is None
