"""Gives waiting engine pods their replicas."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Bind, Evict, Remake, Wake
from weightcache_operator.decisions.gates import hold
from weightcache_operator.decisions.slots import Slots
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica

_NODE_POLL_SECONDS = 10
_REMAKE_AFTER = timedelta(seconds=1.5)  # or a webhook that kept guessing wrong would make a tight loop


def remake(engine: EnginePod, snapshot: Snapshot, message: str) -> Iterator[Action]:
    if not engine.will_be_made_again:
        yield from hold(engine, "WrongWiring", f"{message}; make the pod again")
    elif (left := (_REMAKE_AFTER - engine.age(snapshot.taken)).total_seconds()) > 0:
        yield Wake(left)
    else:
        yield Remake(engine, message)


def bind(engine: EnginePod, replica: Replica, snapshot: Snapshot) -> Bind:
    node = snapshot.nodes[str(replica.node)]["metadata"]
    return Bind(engine, replica, node.get("labels", {}).get(names.HOSTNAME_LABEL, node["name"]))


class Binder:
    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._snapshot = snapshot
        self._cache = cache
        self._slots = Slots(snapshot, cache)
        # Deployments that have given up a predecessor in this reconcile.
        self._stepped: set[str | None] = set()

    def place(self, waiting: Sequence[EnginePod]) -> Iterator[Action]:
        """Oldest first, but an evicted predecessor's own replacement must not take its successor's slot."""
        queue = sorted(waiting, key=lambda each: (-each.age(self._snapshot.taken), each.name))
        superseded = {each.uid for each in queue if self._is_superseded(each)}
        for last in (False, True):
            unbound = []
            for engine in (each for each in queue if (each.uid in superseded) == last):
                # With DRA a pod can go only where the webhook guessed, and right guesses spare a remake.
                best = (each for each in self._slots.best(engine) if each.claim == engine.claim)
                if replica := next(best, None):
                    yield from self._take(engine, replica)
                else:
                    unbound.append(engine)
            for engine in unbound:
                yield from self._wait(engine)

    def _take(self, engine: EnginePod, replica: Replica) -> Iterator[Action]:
        is_free = self._slots.is_free(replica)
        self._slots.give(replica, engine)
        if not is_free:
            yield from hold(
                engine, "SlotFreeing", f"it goes to {replica.name} once an engine there has ended"
            )
        elif engine.claim != replica.claim and not replica.ready and self._webhook_sees_a_warm_slot():
            yield from hold(engine, "NoReplica", f"it waits for {replica.name} to be ready")
        elif engine.claim != replica.claim:
            message = f"it was admitted with the claim {engine.claim}, and the room is on {replica.claim}"
            yield from remake(engine, self._snapshot, message)
        else:
            yield bind(engine, replica, self._snapshot)

    def _webhook_sees_a_warm_slot(self) -> bool:
        """Then it would guess that one for every remade pod, even one that cannot have it."""
        seen, limit = self._snapshot, self._cache.spec.slots or 1
        return any(each.ready and len(seen.engines_of(each)) < limit for each in seen.current_replicas)

    def _wait(self, engine: EnginePod) -> Iterator[Action]:
        slots, name = self._slots, self._cache.metadata.name
        refusals = {each.node: why for each in slots.replicas if (why := slots.objection(engine, each))}
        if best := slots.best(engine):
            yield from self._take(engine, best[0])
        elif not slots.replicas:
            message = f"no replica of the current spec has started; see `kubectl describe weightcache {name}`"
            yield from hold(engine, "NoReplica", message)
        elif predecessors := self._predecessors(engine):
            yield from self._succeed(engine, predecessors[0])
        elif slots.allowed(engine) or not refusals:
            message = (
                f"every replica of {name} that it can use is full; "
                "raise spec.replicas or spec.enginesPerReplica"
            )
            tied = f"it can only use the replica with the claim {engine.claim}, which is full or not there"
            yield from hold(
                engine, "NoRoom", tied if engine.claim and not engine.will_be_made_again else message
            )
        else:
            reasons = "; ".join(f"{why} rules out node {node}" for node, why in list(refusals.items())[:3])
            yield from hold(
                engine, "NoMatchingReplica", f"no replica of {name} is on a node for it: {reasons}"
            )
        if refusals:
            yield Wake(_NODE_POLL_SECONDS)

    def _succeed(self, engine: EnginePod, predecessor: EnginePod) -> Iterator[Action]:
        """One at a time, and not while an earlier successor is unready, so that a bad template costs one."""
        message = (
            "it takes the slot of a predecessor, whose eviction waits its turn and its disruption budget"
        )
        yield from hold(engine, "AwaitingPredecessor", message)
        placed = [each for replica in self._slots.replicas for each in self._slots.staying(replica)]
        starting = any(each.replica_set == engine.replica_set and not each.holds("Ready") for each in placed)
        if not starting and engine.deployment not in self._stepped:
            self._stepped.add(engine.deployment)
            yield Evict(predecessor, "Superseded", f"its successor {engine.name} waits for its slot")

    def _predecessors(self, engine: EnginePod) -> list[EnginePod]:
        """Judged without them, as a pod's anti-affinity often holds against its own kind."""
        if self._is_superseded(engine):
            return []
        slots = self._slots
        placed = (each for replica in slots.replicas for each in slots.staying(replica))
        older = {each.uid for each in placed if not each.gated and self._follows(engine, each)}
        staying = (each for replica in slots.allowed(engine, older) for each in slots.staying(replica))
        found = [each for each in staying if each.uid in older]
        return sorted(found, key=lambda each: (each.holds("Ready"), each.claim != engine.claim, each.name))

    def _is_superseded(self, engine: EnginePod) -> bool:
        others = self._snapshot.engines if engine.replica_set in self._snapshot.revisions else ()
        return any(other.live and self._follows(other, engine) for other in others)

    def _follows(self, later: EnginePod, earlier: EnginePod) -> bool:
        first, second = (self._snapshot.revisions.get(each.replica_set or "") for each in (earlier, later))
        return bool(first and second and first < second) and later.deployment == earlier.deployment
