"""Which of the replicas that no engine needs may go, and when."""

from collections.abc import Iterator
from datetime import datetime

from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Delete, after
from weightcache_operator.decisions.rollout import awaits_room, has_exceeded_quota, is_serving, is_unproven
from weightcache_operator.decisions.scaling import Scaling
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.workloads import uses_cache

# Long enough for a workload to make the next pod.
_LEAST_SECONDS = 10
_TARGET_POLL_SECONDS = 5


class Idle:
    def __init__(self, snapshot: Snapshot, cache: WeightCache, scaling: Scaling) -> None:
        self._snapshot = snapshot
        self._cache = cache
        self._scaling = scaling
        self._slots = scaling.binder.slots

    def remove(self) -> Iterator[Action]:
        current = self._snapshot.current_replicas
        idle = sorted(filter(self._scaling.is_unneeded, current), key=lambda each: (each.ready, -each.index))
        yield from self._outdated()
        yield from self._retained(idle) if self._cache.spec.target_ref else self._beyond_the_number(idle)

    def _outdated(self) -> Iterator[Action]:
        """One that is sound outlasts a new spec that fails, for an undo to come back to."""
        seen, message = self._snapshot, "its spec or its release is out of date"
        current, outdated = seen.current_replicas, seen.outdated_replicas
        is_due = any(each.ready or awaits_room(seen, each) for each in current)
        useless = list(filter(self._has_no_proven_engine, outdated))
        is_room_needed = self._is_over_quota() or any(map(self._holds_up_engines, current))
        newest = max(useless, key=lambda each: (each.created, each.index), default=None)
        for replica in outdated:
            is_in_the_way = (
                is_room_needed
                or seen.has_current_spec(replica)
                or self._has_a_needed_claim(replica)
                or (self._scaling.is_capped and replica is newest)
            )
            if not is_serving(seen, replica) or (is_in_the_way and replica in useless):
                yield Delete(replica.body, "Outdated", message)
            elif is_due or self._cache.spec.target_ref:
                seconds = _LEAST_SECONDS if is_due else self._retention(replica)
                yield from self._once_idle_for(seconds, replica, "Outdated", message)

    def _beyond_the_number(self, idle: list[Replica]) -> Iterator[Action]:
        left = list(self._snapshot.current_replicas)
        for replica in idle:
            peers = [each for each in left if each.ready or not replica.ready]
            if len(peers) > self._cache.spec.replicas and not self._is_passed_over(replica):
                left.remove(replica)
                yield from self._once_idle_for(
                    _LEAST_SECONDS, replica, "ScaledDown", "no engine needs it any more"
                )

    def _retained(self, idle: list[Replica]) -> Iterator[Action]:
        seen = self._snapshot
        blocked = sum(awaits_room(seen, each) for each in seen.current_replicas if each not in idle)
        needed = max(blocked, self._is_over_quota()) - sum(each.terminating for each in seen.own_replicas)
        for at, replica in enumerate(idle):
            if self._has_lost_its_label():
                yield Delete(replica.body, "ScaledDown", "its workload no longer uses the cache")
            elif at < needed or self._has_a_needed_claim(replica):
                yield Delete(replica.body, "ScaledDown", "another replica needs its room or its volume")
            elif not self._is_passed_over(replica):
                seconds = self._retention(replica)
                message = f"it has had no engine for {seconds} s"
                yield from self._once_idle_for(seconds, replica, "ScaledDown", message)

    def _has_lost_its_label(self) -> bool:
        target, body = self._cache.spec.target_ref, self._snapshot.target
        return bool(target and body and not uses_cache(target, body, self._cache.metadata.name))

    def _retention(self, replica: Replica) -> int:
        is_wanted = replica.ready and self._snapshot.target and not self._has_lost_its_label()
        return max(self._cache.spec.retain_seconds if is_wanted else 0, _LEAST_SECONDS)

    def _has_no_proven_engine(self, replica: Replica) -> bool:
        return all(is_unproven(self._snapshot, each, replica) for each in self._slots.staying(replica))

    def _holds_up_engines(self, replica: Replica) -> bool:
        return awaits_room(self._snapshot, replica) and bool(self._slots.staying(replica))

    def _has_a_needed_claim(self, replica: Replica) -> bool:
        """Most volumes attach to one node at a time, and a pod has no address until its own have."""
        return any(
            each.volume_claims & replica.volume_claims
            for each in self._snapshot.current_replicas
            if self._slots.staying(each)
            and each.node not in (None, replica.node)
            and "podIP" not in each.status
        )

    def _is_passed_over(self, replica: Replica) -> bool:
        """By a pod that waits. If it went, another like it would be made for that pod, again and again."""
        slots = self._slots

        def is_placed(engine: EnginePod) -> bool:
            return any(engine in slots.staying(each) for each in slots.suitable(engine))

        waiting = (each for each in self._snapshot.engines if each.waiting and not each.node_rank)
        return any(replica in slots.suitable(each) and not is_placed(each) for each in waiting)

    def _is_over_quota(self) -> bool:
        return bool(self._scaling.missing) and has_exceeded_quota(self._snapshot)

    def _once_idle_for(self, seconds: float, replica: Replica, reason: str, message: str) -> Iterator[Action]:
        if since := self._scaling.idle_since(replica):
            left = seconds - (self._snapshot.taken - datetime.fromisoformat(since)).total_seconds()
            # A target sends no event when it loses its label.
            yield after(min(left, _TARGET_POLL_SECONDS), Delete(replica.body, reason, message))
