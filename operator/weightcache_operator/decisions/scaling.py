"""How many replicas a cache needs now."""

import math
from collections import Counter
from collections.abc import Iterator

from weightcache_operator.api.asked import Asked
from weightcache_operator.api.names import WEIGHTS_ANNOTATION
from weightcache_operator.api.records import timestamp
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.binding import Binder
from weightcache_operator.decisions.matching import serves_otherwise
from weightcache_operator.decisions.rollout import headroom, is_serving
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import Replica


class Scaling:
    def __init__(self, snapshot: Snapshot, cache: WeightCache) -> None:
        self._snapshot = snapshot
        self._cache = cache
        self.binder = Binder(snapshot, cache)
        # For a target, a replica of the new spec for each kind of engine that is on an old one.
        self._trials: set[str] = set()
        # A replica is due, and there are as many as there may be.
        self.is_capped = False
        # What each replica that is to be made is asked to be, if the cache has a target.
        self.missing: list[Asked | None] = []
        if not cache.spec.in_engine_pod:
            self.missing += self._for_target() if cache.spec.target_ref else [None] * self._shortage()

    @property
    def wanted(self) -> int:
        seen, spec = self._snapshot, self._cache.spec
        if spec.in_engine_pod:
            return len(seen.live_replicas)
        return max(len(seen.current_replicas) + len(self.missing), 0 if spec.target_ref else spec.replicas)

    def is_unneeded(self, replica: Replica) -> bool:
        return not (self.binder.slots.staying(replica) or replica.uid in self._trials)

    def idle_since(self, replica: Replica) -> str | None:
        """Some workloads make the next pod only once the last has ended."""
        if not self.is_unneeded(replica) or self._snapshot.occupants(replica):
            return None
        return self._snapshot.last_said(replica).idle_since or timestamp(self._snapshot.taken)

    def _replicas_for(self, pods: int) -> int:
        return math.ceil(pods / (self._cache.spec.slots or pods or 1))

    def _shortage(self) -> int:
        """A new spec is tried on one replica. Then one loads ahead, or all where engines should spread."""
        seen, spec = self._snapshot, self._cache.spec
        # A terminating pod still counts, as it still has its GPUs.
        ending = [each for each in seen.own_replicas if not each.live and seen.has_current_spec(each)]
        old = sum(is_serving(seen, each) for each in seen.outdated_replicas)
        is_proven = any(each.ready for each in seen.current_replicas)
        ahead = spec.replicas if is_proven and spec.slots != 1 else 1
        wanted = min(max(spec.replicas - old, 0) + ahead, spec.replicas)
        due = wanted - len(seen.current_replicas) - len(ending)
        room = headroom(seen, self._cache)
        self.is_capped = due > 0 >= room
        return max(min(max(due, self._replicas_for(len(self.binder.homeless))), room), 0)

    def _for_target(self) -> Iterator[Asked | None]:
        seen = self._snapshot
        homeless = [each.asked for each in self.binder.homeless if each.asked]
        kinds = {each.digest: each for each in homeless}
        for digest, count in Counter(each.digest for each in homeless).items():
            yield from [kinds[digest]] * self._replicas_for(count)
        tried = {each.weights for each in homeless}
        # One that has finished counts until it is deleted, or it would be made again in a tight loop.
        new = [each for each in seen.own_replicas if seen.has_current_spec(each) and not each.terminating]
        old = ((each, at) for at in seen.outdated_replicas for each in seen.engines_of(at))
        # No restart would follow such a trial, and it would keep its GPU from the user's own rollout.
        for engine in (each for each, at in old if not serves_otherwise(seen, each, at)):
            asked = engine.asked
            can_be_restarted = engine.workload == self._cache.spec.target_ref and seen.spec_for(engine)
            if asked and asked.weights not in tried and can_be_restarted:
                tried.add(asked.weights)
                alike = [each.uid for each in new if each.annotation(WEIGHTS_ANNOTATION) == asked.weights]
                self._trials.update(alike[:1])
                if not alike:
                    yield asked
