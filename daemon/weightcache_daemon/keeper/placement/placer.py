"""Measures the warm-up with the Auto components on the host, and moves those that fit to the GPU."""

import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence

from weightcache.errors import WeightCacheError
from weightcache.memory.devices import gpu_ids
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.status import Placed, Stage, Tier, format_bytes
from weightcache.tasks import all_of
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.errors import WarmUpError
from weightcache_daemon.keeper.builds.pool import BuilderPool
from weightcache_daemon.keeper.builds.warming import Warmer
from weightcache_daemon.keeper.placement.capacities import Capacities
from weightcache_daemon.keeper.placement.decision import RankProbes, decide, pinning, unmoved
from weightcache_daemon.keeper.placement.estimate import Probe, next_size
from weightcache_daemon.keeper.placement.promotion import Candidate, GpuBudget
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Config, WarmUp

log = logging.getLogger(__name__)

Reports = list[tuple[Shard, pb.BuilderReport]]
# A rank's number and its GPU. Its components run in turn, so its peak is the highest of theirs.
RankOnGpu = tuple[int, str]


class Placer:
    def __init__(
        self,
        settings: WarmUp,
        state: State,
        capacities: Capacities,
        pool: BuilderPool,
        auto: Sequence[Config],
    ) -> None:
        self._settings = settings
        self._state = state
        self._capacities = capacities
        self._pool = pool
        self._auto = {config.component: config for config in auto}
        self._warmer = Warmer(settings, state, pool)
        self._size = settings.size

    async def run(self, prepare: Callable[[int], Awaitable[None]]) -> pb.Placement:
        """`prepare` tunes, and warms up at a size. It has succeeded last under the placement that stands."""
        if why := self._objection():
            placement = unmoved(Placed.SKIPPED, why, self._auto)
        else:
            self._state.enter(Stage.PLACING)
            placement = await self._measure()
        if placement.reason == Placed.PROMOTED:
            try:
                await self._promote(placement)
                await prepare(self._size)
            except WeightCacheError as error:
                promoted = ", ".join(name for name in self._auto if placement.tiers[name] == Tier.GPU)
                why = f"{promoted} went back to the host, as {error}"
                log.info("Rolling back: %s", error)
                placement = unmoved(Placed.ROLLED_BACK, why, self._auto)
                await self._pool.roll_back()
        if placement.reason != Placed.PROMOTED:
            try:
                await prepare(self._size)
            except WeightCacheError:
                log.info("Placement: %s: %s", placement.reason, placement.message)
                raise
        placement.message += f". {pinning(placement.tiers)}"
        log.info("Placement: %s: %s", placement.reason, placement.message)
        return placement

    def _objection(self) -> str | None:
        settings, shards = self._settings, self._pool.shards
        quantized = (
            each.key.component for each in shards if Traits.of(each.manifest.fingerprint).quantization
        )
        objections = {
            "there is no GPU": not gpu_ids(engine_device(shard.manifest) for shard in shards),
            "promotion is turned off": not settings.may_promote,
            "no workload is stated": not settings.workload,
            "there is no warm-up function to measure": not settings.function,
            f"{(first := next(quantized, None))} is quantized": first is not None,
            "the components were not loaded together": {each.key.component for each in shards}
            != self._state.configs.keys(),
        }
        return next((why for why, holds in objections.items() if holds), None)

    async def _measure(self) -> pb.Placement:
        probes: defaultdict[RankOnGpu, list[Probe]] = defaultdict(list)
        saved: Counter[str] = Counter()
        tried: list[tuple[int, bool]] = []
        while size := next_size(self._settings.size, tried):
            reports = await self._probe(size)
            tried.append((size, bool(reports)))
            for rank in set(map(_rank_on_gpu, self._pool.shards)):
                own = [report.probed for shard, report in reports if _rank_on_gpu(shard) == rank]
                baseline = min((each.baseline_bytes for each in own), default=0)
                probes[rank].append(
                    Probe(size, baseline, max((each.peak_bytes for each in own), default=None))
                )
            if reports:
                most = max(report.probed.peak_bytes for _, report in reports)
                log.info("At size %d the warm-up needs %s", size, format_bytes(most))
            for shard, report in reports:
                self._capacities.learn(engine_device(shard.manifest), report.probed.capacity_bytes)
                saved.update(dict(report.probed.moved_bytes))
            # Where none has fitted, the warm-up has one more chance.
            self._size = max((size for size, fitted in tried if fitted), default=max(size // 2, 1))
            if any(report.probed.compiled for _, report in reports):
                return unmoved(Placed.SKIPPED, "the warm-up runs torch.compile", self._auto)
        weights = self._warmer.weights()
        return decide(
            [RankProbes(gpu, found) for (_, gpu), found in sorted(probes.items())],
            {gpu: GpuBudget(self._capacities.capacity(gpu), weights[gpu]) for _, gpu in probes},
            [Candidate(name, self._bytes_by_gpu(name), saved[name]) for name in self._auto],
            self._settings.workload or 0,
        )

    async def _probe(self, size: int) -> Reports:
        """Nothing if any rank runs out of memory."""
        try:
            return await self._warmer.call(Action.PROBE, size)
        except WarmUpError as error:
            if error.reason != WarmUpError.NO_MEMORY:
                raise
        log.info("The warm-up ran out of GPU memory at size %d", size)
        await self._pool.roll_back()  # for new builders, as the other ranks may wait for that one
        return []

    async def _promote(self, placement: pb.Placement) -> None:
        """And prove that the warm-up still fits."""
        for name, config in self._auto.items():
            if placement.tiers[name] == Tier.GPU:
                shards = [shard for shard in self._pool.shards if shard.key.component == name]
                await all_of(self._pool.move(shard, config.transport) for shard in shards)
        peaks: Counter[RankOnGpu] = Counter()
        for shard, report in await self._warmer.call(Action.PROBE, self._size):
            peaks[_rank_on_gpu(shard)] = max(peaks[_rank_on_gpu(shard)], report.probed.peak_bytes)
        used = self._warmer.weights()
        for (_, gpu), peak in peaks.items():
            used[gpu] += peak
        placement.measured_bytes = max(used[gpu] for _, gpu in peaks)
        placement.message += (
            f"; a run at size {self._size} then took {format_bytes(placement.measured_bytes)}"
        )

    def _bytes_by_gpu(self, component: str) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for shard in self._pool.shards:
            sizes[engine_device(shard.manifest)] += shard.size * (shard.key.component == component)
        return +sizes


def _rank_on_gpu(shard: Shard) -> RankOnGpu:
    return shard.key.rank, engine_device(shard.manifest)
