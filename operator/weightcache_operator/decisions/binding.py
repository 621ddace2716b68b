"""Gives waiting engine pods their replicas."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from weightcache_operator.api import names
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Bind, Remake, Wake, after
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.gates import hold
from weightcache_operator.decisions.health import failure_of, unschedulable
from weightcache_operator.decisions.matching import lacks_group
from weightcache_operator.decisions.rollout import headroom
from weightcache_operator.decisions.routes import NO_ROUTE, no_route_to
from weightcache_operator.decisions.slots import Slots
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica

_NODE_POLL_SECONDS = 10
_REMAKE_AFTER = timedelta(seconds=1.5)  # or a webhook that kept guessing wrong would make a tight loop


def remake(engine: EnginePod, snapshot: Snapshot, message: str) -> Iterator[Action]:
    if engine.will_be_made_again:
        yield after((_REMAKE_AFTER - engine.age(snapshot.taken)).total_seconds(), Remake(engine, message))
    else:
        yield from hold(engine, "WrongWiring", f"{message}; make the pod again")


def miswiring(snapshot: Snapshot, engine: EnginePod) -> str | None:
    if (spec := snapshot.spec_for(engine)) is None:
        return f"it was admitted for an earlier spec of WeightCache {snapshot.key.name}"
    guessed, wanted = engine.annotation(names.WIRING_ANNOTATION), str(snapshot.wiring(spec))
    message = f"it was admitted for ({guessed}) and WeightCache {snapshot.key.name} needs ({wanted})"
    return None if guessed == wanted else message


def is_worker(snapshot: Snapshot, engine: EnginePod) -> bool:
    """Of an engine that spans nodes. It goes where its leader has gone."""
    return bool(engine.node_rank and (spec := snapshot.spec_for(engine)) and spec.nodes > 1)


def bind(engine: EnginePod, replica: Replica, snapshot: Snapshot) -> Bind:
    node = snapshot.nodes[str(replica.node)]["metadata"]
    return Bind(engine, replica, node.get("labels", {}).get(names.HOSTNAME_LABEL, node["name"]))


class Binder:
    """Places the waiting pods as it is made, since what is left over decides which replicas to make."""

    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._snapshot = snapshot
        self._cache = cache
        self.slots = Slots(snapshot, cache)
        # The pods for which a replica is to be made.
        self.homeless: list[EnginePod] = []
        # The replicas, by UID, for which a pod is being made again.
        self.awaited: set[str] = set()
        waiting = [each for each in snapshot.engines if each.waiting and not miswiring(snapshot, each)]
        self.actions = list(self._place([each for each in waiting if not is_worker(snapshot, each)]))

    def _place(self, waiting: Sequence[EnginePod]) -> Iterator[Action]:
        unbound = []
        for engine in sorted(waiting, key=lambda each: (each.created, each.name)):
            # With DRA a pod can go only where the webhook guessed, and right guesses spare a remake.
            best = (each for each in self.slots.best(engine) if each.gpu_claim == engine.gpu_claim)
            if replica := next(best, None):
                yield from self._take(engine, replica)
            else:
                unbound.append(engine)
        for engine in unbound:
            replicas = self.slots.best(engine)
            yield from self._take(engine, replicas[0]) if replicas else hold(engine, *self._why_not(engine))
        if any(self.slots.objection(at, each) for at in waiting for each in self.slots.suitable(at)):
            yield Wake(_NODE_POLL_SECONDS)

    def _take(self, engine: EnginePod, replica: Replica) -> Iterator[Action]:
        is_free = self.slots.is_free(engine, replica)
        self.slots.give(replica, engine)
        if not self._snapshot.has_started(replica):
            trouble = failure_of(replica) or unschedulable(replica)
            wait = f"it waits for {replica.name}"
            if self._is_successor(engine):
                wait = f"it cannot start beside the pod that it replaces, so {wait}"
            if trouble:
                reason, _, cause = self._earlier_failure(engine).partition(": ")
                before = cause and f"; its last try there failed, and `rollout restart` tries again: {cause}"
                yield from hold(engine, reason or trouble.reason, f"{wait}: {trouble.message}{before}")
            else:
                yield from hold(engine, "NoReplica", f"{wait} to start")
        elif problem := no_route_to(self._snapshot, engine, replica):
            yield from hold(engine, NO_ROUTE, problem)
        elif not is_free:
            yield from hold(
                engine, "SlotFreeing", f"it goes to {replica.name} once an engine there has ended"
            )
        elif engine.gpu_claim != replica.gpu_claim:
            self.awaited.add(replica.uid)
            message = f"it was admitted with the claim {engine.gpu_claim}"
            yield from remake(engine, self._snapshot, f"{message}, and the room is on {replica.gpu_claim}")
        else:
            yield bind(engine, replica, self._snapshot)

    def _earlier_failure(self, engine: EnginePod) -> str:
        """Of a pod like it, beside its predecessor. Another GPU would not mend a bad template."""
        replicas = self._snapshot.own_replicas
        tried = (each for each in replicas if each.annotation(names.CROWDED_ANNOTATION) == engine.template)
        return next((each.annotation(names.CAUSE_ANNOTATION) or "" for each in tried), "")

    def _why_not(self, engine: EnginePod) -> tuple[str, str]:
        """A reason and a message."""
        name = self._cache.metadata.name
        see_cache = f"see `kubectl describe weightcache {name}`"
        if lacks_group(self._snapshot, engine):
            return "NoMatchingReplica", f"{name} spans several nodes, so use a LeaderWorkerSet of that size"
        if self._earns_a_replica(engine):
            self.homeless.append(engine)
            return "NoReplica", f"it waits for a new replica; {see_cache}"
        if not self.slots.suitable(engine):
            return "NoReplica", f"no replica of the current spec runs; {see_cache}"
        if reasons := self._why_no_node_fits(engine):
            return "NoMatchingReplica", f"no replica of {name} is on a node for it: {reasons}"
        if engine.is_tied_to_claim:
            only = f"the replica with the claim {engine.gpu_claim}"
            return "NoRoom", f"it can only use {only}, which is full or not there"
        advice = "raise spec.replicas or spec.enginesPerReplica"
        return "NoRoom", f"every replica of {name} that it can use is full; {advice}"

    def _why_no_node_fits(self, engine: EnginePod) -> str | None:
        slots = self.slots
        if slots.allowed(engine) and not self._cache.spec.target_ref:
            return None
        refusals = {at.node: why for at in slots.suitable(engine) if (why := slots.objection(engine, at))}
        return "; ".join(f"{why} rules out node {node}" for node, why in list(refusals.items())[:3])

    def _earns_a_replica(self, engine: EnginePod) -> bool:
        """Wherever the pod would have had a GPU of its own, unless the last such replica was of no use."""
        seen, spec, asked = self._snapshot, self._cache.spec, self._snapshot.asked_by(engine)
        if engine.is_tied_to_claim:
            return False
        for each in seen.own_replicas:
            is_twin = seen.has_current_spec(each) and not each.terminating
            is_twin &= each.annotation(names.ASKED_ANNOTATION) == (asked and asked.digest)
            if is_twin and (each.finished or not (self.slots.staying(each) or self._is_stranded(each))):
                return False
        if spec.target_ref:
            return True
        is_displaced = any(map(self._is_stranded, seen.own_replicas))
        return headroom(seen, self._cache) > 0 and (is_displaced or self._is_successor(engine))

    def _is_stranded(self, replica: Replica) -> bool:
        """On a node that would not take it now, as after a cordon."""
        node = self._snapshot.node_of(replica)
        return bool(node and objection(replica.body, node))

    def _is_successor(self, engine: EnginePod) -> bool:
        return any(
            each.live and each.daemon_uid and engine.rolls_with(each) for each in self._snapshot.engines
        )
