"""How many replicas a cache needs now, and which of the idle ones may go."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from weightcache_operator.api.asked import Asked
from weightcache_operator.api.records import timestamp
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Delete, Wake
from weightcache_operator.decisions.binding import Binder
from weightcache_operator.decisions.health import lacks_room, unschedulable
from weightcache_operator.decisions.rollout import is_serving, is_unproven
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.suiting import suitable
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.workloads import uses_cache

# Long enough for a workload to make the next pod.
_LEAST_IDLE_SECONDS = 10
_TARGET_POLL_SECONDS = 5


class Scaling:
    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._snapshot = snapshot
        self._cache = cache
        self.binder = Binder(snapshot, cache)
        # For a target, a replica of the new spec for each kind of engine that is on an old one.
        self._trials: set[str] = set()
        # What each replica that is to be made is asked to be, if the cache has a target.
        self.missing = list(self._for_target() if cache.spec.target_ref else [None] * self._shortage())

    @property
    def wanted(self) -> int:
        seen, spec = self._snapshot, self._cache.spec
        if spec.in_engine_pod:
            return len(seen.live_replicas)
        return max(len(seen.current_replicas) + len(self.missing), 0 if spec.target_ref else spec.replicas)

    def idle_since(self, replica: Replica) -> str | None:
        if self.binder.slots.staying(replica) or replica.uid in self._trials:
            return None
        return self._snapshot.last_said(replica).idle_since or timestamp(self._snapshot.taken)

    def _for(self, pods: int) -> int:
        return math.ceil(pods / (self._cache.spec.slots or pods or 1))

    def _shortage(self) -> int:
        """A new spec is tried on one replica. Then one loads ahead, or all where engines should spread."""
        seen, spec = self._snapshot, self._cache.spec
        if spec.in_engine_pod:
            return 0
        # A terminating pod still counts, as it still has its GPUs.
        ending = [each for each in seen.own_replicas if not each.live and seen.has_current_spec(each)]
        old = sum(is_serving(seen, each) for each in seen.outdated_replicas)
        is_proven = any(each.ready for each in seen.current_replicas)
        ahead = spec.replicas if is_proven and spec.slots != 1 else 1
        due = min(max(spec.replicas - old, 0) + ahead, spec.replicas)
        extra = min(self._for(len(self.binder.homeless)), 2 * spec.replicas - len(seen.live_replicas))
        return max(due - len(seen.current_replicas) - len(ending), extra, 0)

    def _for_target(self) -> Iterator[Asked | None]:
        seen = self._snapshot
        homeless = [each.asked for each in self.binder.homeless if each.asked]
        kinds = {each.digest: each for each in homeless}
        for digest, count in Counter(each.digest for each in homeless).items():
            yield from [kinds[digest]] * self._for(count)
        tried = {each.weights for each in homeless}
        for engine in (each for replica in seen.outdated_replicas for each in seen.engines_of(replica)):
            if engine.asked and seen.spec_for(engine) and engine.asked.weights not in tried:
                tried.add(engine.asked.weights)
                new = [each.uid for each in suitable(seen, engine) if seen.is_current(each)]
                self._trials.update(new[:1])
                yield from [] if new else [engine.asked]

    def remove_idle(self) -> Iterator[Action]:
        seen = self._snapshot
        yield from self._remove_outdated()
        idle = sorted(filter(self.idle_since, seen.current_replicas), key=lambda at: (at.ready, -at.index))
        if self._cache.spec.target_ref:
            yield from self._remove_retained(idle)
            return
        left = list(seen.current_replicas)
        for replica in idle:
            peers = [each for each in left if each.ready or not replica.ready]
            if len(peers) > self._cache.spec.replicas and not self._is_passed_over(replica):
                left.remove(replica)
                yield self._after(_LEAST_IDLE_SECONDS, replica, "ScaledDown", "no engine needs it any more")

    def _remove_outdated(self) -> Iterator[Action]:
        seen, message = self._snapshot, "its spec or its release is out of date"
        current, staying = seen.current_replicas, self.binder.slots.staying
        is_urgent = self._is_over_quota() or any(unschedulable(each) and staying(each) for each in current)
        is_due = is_urgent or any(each.ready or lacks_room(each) for each in current)
        for replica in seen.outdated_replicas:
            is_useless = all(is_unproven(seen, each, replica) for each in staying(replica))
            if not is_serving(seen, replica) or (
                is_useless and (is_urgent or seen.has_current_spec(replica))
            ):
                yield Delete(replica.body, "Outdated", message)
            elif self.idle_since(replica) and (is_due or self._cache.spec.target_ref):
                yield self._after(_LEAST_IDLE_SECONDS, replica, "Outdated", message)

    def _remove_retained(self, idle: list[Replica]) -> Iterator[Action]:
        """The GPUs go at once to a replica that lacks them, or to a workload that has lost the label."""
        seen, spec = self._snapshot, self._cache.spec
        blocked = sum(lacks_room(each) and not self.idle_since(each) for each in seen.current_replicas)
        needed = max(blocked, self._is_over_quota()) - sum(each.terminating for each in seen.own_replicas)
        is_labelled = (
            spec.target_ref and seen.target and uses_cache(spec.target_ref, seen.target, seen.key.name)
        )
        for at, replica in enumerate(idle):
            if at < needed or not is_labelled:
                why = (
                    "another replica needs its room"
                    if is_labelled
                    else "its workload no longer uses the cache"
                )
                yield Delete(replica.body, "ScaledDown", why)
            elif not self._is_passed_over(replica):
                seconds = max(spec.retain_seconds * replica.ready, _LEAST_IDLE_SECONDS)
                yield self._after(seconds, replica, "ScaledDown", f"it has had no engine for {seconds} s")
                yield Wake(_TARGET_POLL_SECONDS)

    def _is_passed_over(self, replica: Replica) -> bool:
        """By a pod that waits. If it went, another like it would be made for that pod, again and again."""
        slots = self.binder.slots

        def is_placed(engine: EnginePod) -> bool:
            return any(engine in slots.staying(each) for each in slots.suitable(engine))

        waiting = (each for each in self._snapshot.engines if each.waiting and not each.node_rank)
        return any(replica in slots.suitable(each) and not is_placed(each) for each in waiting)

    def _is_over_quota(self) -> bool:
        said = (each for each in self._cache.status.conditions if each.reason == "CreateRefused")
        return bool(self.missing) and any("exceeded quota" in at.message for at in said)

    def _after(self, seconds: float, replica: Replica, reason: str, message: str) -> Action:
        since = datetime.fromisoformat(str(self.idle_since(replica)))
        left = seconds - (self._snapshot.taken - since).total_seconds()
        return Wake(left) if left > 0 else Delete(replica.body, reason, message)
