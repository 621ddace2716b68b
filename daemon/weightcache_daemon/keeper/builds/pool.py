"""The builders of one task, one for each shard. If one fails, all stop and all their memory is freed."""

from __future__ import annotations

import asyncio
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from weightcache.memory.devices import gpu_ids
from weightcache.memory.transports import DEVICE_KINDS
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import close_all
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.status import Stage
from weightcache.tasks import all_of, in_time
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.errors import WarmUpError
from weightcache_daemon.keeper.builds.builder import Builder
from weightcache_daemon.keeper.builds.nodes import KeepPace
from weightcache_daemon.keeper.builds.scratch import scratch_folder
from weightcache_daemon.keeper.shards import Key, Shard
from weightcache_daemon.settings import Config, Settings, WarmUp, to_json


@dataclass(frozen=True)
class LoadedBuilder:
    """A builder that has one rank's tensors on the host."""

    builder: Builder
    config: Config
    rank: int
    demand: pb.Demand

    @property
    def device(self) -> str:
        return self.config.memory_of(self.rank)


class BuilderPool:
    """On leaving, frees all that has not been handed over."""

    def __init__(self) -> None:
        self._builders: list[Builder] = []
        self._planner: Builder | None = None
        self._meter: Builder | None = None
        self._shards: list[Shard] = []
        # Those that a copy has replaced, and may again.
        self._originals: list[Shard] = []
        # Each builder that has worked on a shard.
        self._builders_by_shard: defaultdict[Key, list[Builder]] = defaultdict(list)

    @property
    def shards(self) -> list[Shard]:
        return sorted(self._shards, key=lambda shard: shard.key)

    async def __aenter__(self) -> BuilderPool:
        return self

    async def __aexit__(self, *_: object) -> None:
        for shard in (*self._shards, *self._originals):
            close_all(shard.descriptors)
        await self.dismiss(self._builders)

    async def plan(
        self,
        settings: Settings,
        warm_up: WarmUp,
        resident: Shard | None,
        on_news: Callable[[pb.BuilderReport], None],
        with_digest: bool,
    ) -> pb.Plan:
        order = pb.BuilderOrder(
            action=Action.PLAN,
            details=to_json(settings),
            resident=resident.published if resident else None,
            with_digest=with_digest,
            warm_up=to_json(warm_up),
        )
        report, _ = await (await self._the_planner()).ask(order, on_news=on_news)
        return report.plan

    async def digest_of(self, function: str) -> str:
        """In a builder, as finding a module imports its packages."""
        report, _ = await (await self._the_planner()).ask(
            pb.BuilderOrder(action=Action.DIGEST, details=function)
        )
        return report.digest

    async def objection_to(self, shard: Shard, settings: Settings) -> str | None:
        order = pb.BuilderOrder(action=Action.ADOPT, details=to_json(settings), resident=shard.published)
        report, _ = await (await self._start_builder()).ask(order, shard.descriptors)
        return next(iter(report.outcome.differences), None)

    async def load(self, configs: Iterable[Config]) -> list[LoadedBuilder]:
        generation = uuid.uuid4().hex

        async def load_rank(config: Config, rank: int, scratch: str) -> LoadedBuilder:
            builder, self._planner = self._planner, None  # it has imported the engine already
            builder = builder or await self._start_builder()
            order = pb.BuilderOrder(
                action=Action.LOAD,
                details=to_json(config),
                key=pb.ShardKey(generation=generation, component=config.component, rank=rank),
                rendezvous=os.path.join(scratch, config.component),
            )
            report, _ = await builder.ask(order)
            return LoadedBuilder(builder, config, rank, report.demand)

        with scratch_folder() as scratch:
            return await all_of(
                load_rank(config, rank, scratch) for config in configs for rank in range(len(config.devices))
            )

    async def fill(self, loaded: Sequence[LoadedBuilder], advance: Callable[[pb.Progress], None]) -> None:
        total = sum(each.demand.needed_bytes for each in loaded)
        done = [0] * len(loaded)

        async def fill_rank(index: int, builder: Builder) -> None:
            def on_news(news: pb.BuilderReport) -> None:
                done[index] = news.done_bytes
                advance(pb.Progress(done_bytes=sum(done), total_bytes=total))

            self._add(builder, *await builder.ask(pb.BuilderOrder(action=Action.FILL), on_news=on_news))

        if gpu_ids(each.config.devices[each.rank] for each in loaded):
            self._meter = await self._start_builder()  # so that it has started by the time that it is needed
        advance(pb.Progress(total_bytes=total))
        await all_of(fill_rank(index, each.builder) for index, each in enumerate(loaded))

    async def start_engine(
        self,
        config: Config,
        source: pb.Source,
        warm_up: WarmUp,
        enter: Callable[[Stage], None],
        keep_pace: KeepPace,
    ) -> None:
        """Build all ranks of a component by the engine's own start."""
        builder = await self._start_builder()
        key = pb.ShardKey(generation=uuid.uuid4().hex, component=config.component)
        blank = pb.ManifestReply(manifest=pb.Manifest(key=key, fingerprint=pb.Fingerprint(source=source)))
        with scratch_folder() as scratch:
            details = to_json(replace(config, scratch=scratch))
            try:
                await keep_pace()
                for action in (Action.START, Action.READ_TUNING, Action.STOP) * 2:
                    order = pb.BuilderOrder(
                        action=action, details=details, warm_up=to_json(warm_up), resident=blank
                    )
                    step = builder.ask(order, on_news=lambda news: enter(Stage(news.stage)))
                    await in_time(step, warm_up.timeout, "the engine's start", WarmUpError.TIMED_OUT)
                    await keep_pace()
            except BaseException:
                await self.dismiss([builder])  # now, as another try would need its memory
                raise
        for key.rank in range(len(config.devices)):
            self._add(builder, *await builder.ask(pb.BuilderOrder(action=Action.TAKE, key=key)))
        if not builder.exported:
            await self.dismiss([builder])

    async def check(self, shard: Shard, digest: str) -> pb.Outcome:
        order = pb.BuilderOrder(action=Action.CHECK, resident=shard.published, details=digest)
        report, _ = await (await self._the_planner()).ask(order, shard.descriptors)
        return report.outcome

    async def compare(self, loaded: LoadedBuilder, shard: Shard) -> pb.Outcome:
        order = pb.BuilderOrder(action=Action.COMPARE, resident=shard.published)
        report, _ = await loaded.builder.ask(order, shard.descriptors)
        return report.outcome

    def borrow(self, shards: Iterable[Shard]) -> None:
        """Work on copies of resident shards, which share their memory."""
        for shard in shards:
            self._shards.append(
                Shard(deepcopy(shard.published), tuple(map(os.dup, shard.descriptors)), shard.exporter)
            )
            self._builders_by_shard[shard.key] += filter(None, [shard.exporter])

    async def move(
        self, shard: Shard, transport: str, host_use: pb.HostUse | None = None
    ) -> tuple[Shard, float]:
        """A copy, and the seconds that it took. It replaces `shard`, if that is one of this pool's."""
        published = deepcopy(shard.published)
        order = pb.BuilderOrder(
            action=Action.MOVE, resident=published, transport=transport, host_use=host_use
        )
        order.resident.manifest.transport = shard.parked_in or shard.manifest.transport
        self._builders_by_shard[shard.key].append(builder := await self._start_builder())
        report, descriptors = await builder.ask(order, shard.descriptors)
        published.ipc_handles[:] = report.moved.ipc_handles
        if DEVICE_KINDS.get(transport) == "cuda":
            manifest = published.manifest
            manifest.transport, manifest.device, manifest.runs_on = transport, engine_device(manifest), ""
            copy = Shard(published, descriptors, None if descriptors else builder)
        else:
            copy = Shard(published, descriptors, parked_in=transport)
        if shard in self._shards:
            self._shards.remove(shard)
            self._originals.append(shard)
        self._shards.append(copy)
        if not copy.exporter:
            await self.dismiss([builder])
        return copy, report.moved.seconds

    async def roll_back(self) -> None:
        """Undo every move. All workers go, as they may hang or still map a copy."""
        replaced = {shard.key for shard in self._originals}
        for copy in [shard for shard in self._shards if shard.key in replaced]:
            self._shards.remove(copy)
            copy.free()
        self._shards, self._originals = self._shards + self._originals, []
        kept = {self._meter, *(shard.exporter for shard in self._shards)}
        await self.dismiss([builder for builder in self._builders if builder not in kept])

    async def work(
        self, shard: Shard, order: pb.BuilderOrder, others: Sequence[Shard] = ()
    ) -> pb.BuilderReport:
        """Never by an exporter: a kernel that hangs or crashes there would take the weights with it."""
        if not self.workers_of(shard):
            self._builders_by_shard[shard.key].append(await self._start_builder())
        order.resident.CopyFrom(shard.published)
        order.others.extend(each.published for each in others)
        descriptors = [descriptor for each in (shard, *others) for descriptor in each.descriptors]
        report, _ = await self.workers_of(shard)[0].ask(order, descriptors)
        return report

    def workers_of(self, shard: Shard) -> list[Builder]:
        return [
            each
            for each in self._builders_by_shard[shard.key]
            if not (each.dismissed or each is shard.exporter)
        ]

    def marks_of(self, shard: Shard) -> frozenset[str]:
        return frozenset(builder.mark for builder in self._builders_by_shard[shard.key])

    async def measure(self) -> pb.Readings:
        if not (gpus := gpu_ids(engine_device(shard.manifest) for shard in self._shards)):
            return pb.Readings()
        self._meter = self._meter or await self._start_builder()
        report, _ = await self._meter.ask(pb.BuilderOrder(action=Action.MEASURE, devices=gpus))
        return report.readings

    async def dismiss(self, builders: Sequence[Builder]) -> None:
        for builder in builders:
            builder.dismiss()
        await asyncio.gather(*(builder.death() for builder in builders))

    async def hand_over(self) -> list[Shard]:
        """Its shards, once every builder that need not stay has gone."""
        exporters = {shard.exporter for shard in self._shards}
        await self.dismiss([builder for builder in self._builders if builder not in exporters])
        shards, self._shards, self._builders = self.shards, [], []
        return shards

    def _add(self, builder: Builder, report: pb.BuilderReport, descriptors: tuple[int, ...]) -> None:
        self._shards.append(shard := Shard(report.published, descriptors, None if descriptors else builder))
        self._builders_by_shard[shard.key].append(builder)

    async def _the_planner(self) -> Builder:
        self._planner = self._planner or await self._start_builder()
        return self._planner

    async def _start_builder(self) -> Builder:
        self._builders.append(builder := await Builder.start())
        return builder
