"""Who has which place on a cache's replicas, as one reconcile hands places out."""

from collections.abc import Sequence

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.health import failure_of, has_missed
from weightcache_operator.decisions.loans import borrows
from weightcache_operator.decisions.matching import serves_otherwise, suitable
from weightcache_operator.decisions.rollout import surplus
from weightcache_operator.decisions.routes import no_route_to
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.upgrades import hosts, is_guest
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.invocations import gpu_share


class Slots:
    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._snapshot = snapshot
        self._spec = cache.spec
        self._going = {each.uid for each in surplus(snapshot, cache)}
        self._staying = {each.uid: snapshot.engines_of(each) for each in snapshot.own_replicas}
        self._suitable: dict[str, list[Replica]] = {}

    def suitable(self, engine: EnginePod) -> list[Replica]:
        """Those that have not started too, so that no two pods wait for one slot."""
        if engine.uid not in self._suitable:
            found = suitable(self._snapshot, engine)
            found += hosts(self._snapshot, engine, found)
            self._suitable[engine.uid] = [each for each in found if each.uid not in self._going]
        return self._suitable[engine.uid]

    def objection(self, engine: EnginePod, replica: Replica) -> str | None:
        seen = self._snapshot
        neighbours = (
            (other.body, its_node)
            for each in seen.own_replicas
            if (its_node := seen.node_of(each))
            for other in self.staying(each)
        )
        return objection(engine.body, node, neighbours) if (node := seen.node_of(replica)) else None

    def allowed(self, engine: EnginePod) -> list[Replica]:
        found = [each for each in self.suitable(engine) if not self.objection(engine, each)]
        return [at for at in found if at.gpu_claim == engine.gpu_claim] if engine.is_tied_to_claim else found

    def best(self, engine: EnginePod) -> list[Replica]:
        """Those with a slot that is free or being freed: the warm ones if there are any, the best first."""
        open_ = [each for each in self.allowed(engine) if self._has_room(engine, each, self.staying(each))]
        fittest = max((self._fitness(engine, each) for each in open_), default=None)
        return sorted(
            (each for each in open_ if self._fitness(engine, each) == fittest),
            key=lambda each: (
                any(borrows(engine, other, each) for other in self.staying(each)),
                not self.is_free(engine, each),
                len(self.staying(each)),
                each.index,
            ),
        )

    def is_free(self, engine: EnginePod, replica: Replica) -> bool:
        leaving = [each for each in self._snapshot.occupants(replica) if each.terminating]
        return self._has_room(engine, replica, [*self.staying(replica), *leaving])

    def staying(self, replica: Replica) -> list[EnginePod]:
        return self._staying[replica.uid]

    def give(self, replica: Replica, engine: EnginePod) -> None:
        self._staying[replica.uid].append(engine)

    def _has_room(self, engine: EnginePod, replica: Replica, others: Sequence[EnginePod]) -> bool:
        # A pod that has missed would otherwise keep out the very pod that mends its template.
        others = [each for each in others if not (engine.rolls_with(each) and has_missed(each))]
        is_crowded = replica.annotation(names.CROWDED_ANNOTATION) == engine.template
        if is_crowded and any(map(engine.rolls_with, others)):
            return False
        if self._spec.slots is None or len(others) < self._spec.slots:
            return True
        is_by_default = self._spec.engines_per_replica is None
        return is_by_default and len(others) == 1 and _starts_beside(engine, others[0], replica)

    def _fitness(self, engine: EnginePod, replica: Replica) -> tuple[bool, ...]:
        return (
            not no_route_to(self._snapshot, engine, replica),
            replica.ready,
            # Its like has served there, and might miss on a replica of the new spec.
            serves_otherwise(self._snapshot, engine, replica),
            self._snapshot.is_current(replica) and not is_guest(self._snapshot, engine, replica),
            failure_of(replica) is None,
            self._snapshot.has_started(replica),
        )


def _starts_beside(successor: EnginePod, predecessor: EnginePod, replica: Replica) -> bool:
    if successor.spans_nodes or not (predecessor.terminating or successor.rolls_with(predecessor)):
        return False
    uses_gpus = bool(successor.annotation(names.ACCESS_ANNOTATION))
    both_fit = not uses_gpus or gpu_share(successor.body) + gpu_share(predecessor.body) <= 1
    return both_fit or borrows(successor, predecessor, replica)
