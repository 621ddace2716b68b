"""Has builders call the user's warm-up function, a component at a time and on all its ranks at once."""

import os
from collections import Counter
from itertools import groupby

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.status import shard_name
from weightcache.tasks import all_of, in_time
from weightcache_daemon.errors import WarmUpError
from weightcache_daemon.keeper.builds.pool import BuilderPool
from weightcache_daemon.keeper.builds.scratch import scratch_folder
from weightcache_daemon.keeper.placement.capacities import bytes_by_device
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import WarmUp, to_json


class Warmer:
    def __init__(self, settings: WarmUp, state: State, pool: BuilderPool) -> None:
        self._settings = settings
        self._state = state
        self._pool = pool

    async def call(self, action: str, size: int) -> list[tuple[Shard, pb.BuilderReport]]:
        """Raises WarmUpError, with the other ranks left as they are."""
        reports: list[tuple[Shard, pb.BuilderReport]] = []
        for _, group in groupby(self._pool.shards, lambda shard: shard.key.component):
            ranks = list(group)
            with scratch_folder() as scratch:
                order = pb.BuilderOrder(
                    action=action,
                    details=to_json(self._settings),
                    rendezvous=os.path.join(scratch, "ranks"),
                    devices=[engine_device(each.manifest) for each in ranks],
                    size=size,
                )
                reports += zip(ranks, await all_of(self._call(each, order) for each in ranks), strict=True)
        return reports

    def weights(self) -> Counter[str]:
        """By device, with those that engines still hold."""
        keys = {shard.key for shard in self._pool.shards}
        held = (shard for key, shard in self._state.shards.items() if key not in keys)
        return bytes_by_device([*self._pool.shards, *held])

    async def _call(self, shard: Shard, common: pb.BuilderOrder) -> pb.BuilderReport:
        order, gpu = pb.BuilderOrder(), engine_device(shard.manifest)
        order.CopyFrom(common)
        if cap := self._settings.gpu_bytes:
            order.room_bytes = max(cap - self.weights()[gpu], 0) // common.devices[:].count(gpu)
        try:
            work = self._pool.work(shard, order, self._others(shard))
            return await in_time(work, self._settings.timeout, "it", WarmUpError.TIMED_OUT)
        except WeightCacheError as error:
            is_telling = error.reason in (WarmUpError.TIMED_OUT, WarmUpError.NO_MEMORY)
            raise WarmUpError(
                f"{self._settings.function} failed on {shard_name(shard.manifest.key)}: {error}",
                reason=error.reason if is_telling else None,
            ) from None

    def _others(self, shard: Shard) -> list[Shard]:
        found = {
            each.key.component: each
            for each in (*self._state.all_current(), *self._pool.shards)
            if each.key.rank == shard.key.rank and not each.parked_in
        }
        return [each for component, each in found.items() if component != shard.key.component]
