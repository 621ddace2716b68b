"""Makes components resident, from engines or from disk, and checks them. One task runs at a time."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from weightcache.engines.registry import SERVERS
from weightcache.errors import DeviceError, WeightCacheError
from weightcache.memory.devices import gpu_ids
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import HUB_SCHEME, engine_of, split_hub_name
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.status import Stage, Tier
from weightcache.tasks import all_of
from weightcache.tuning.caches import key_of
from weightcache_daemon.keeper.builds.exporters import Exporters
from weightcache_daemon.keeper.builds.nodes import Nodes
from weightcache_daemon.keeper.builds.pool import BuilderPool, LoadedBuilder
from weightcache_daemon.keeper.builds.preparation import Preparer
from weightcache_daemon.keeper.folder import forget_manifest, save_manifest
from weightcache_daemon.keeper.options import KeeperOptions
from weightcache_daemon.keeper.placement.capacities import Capacities, NoRoomError, bytes_by_device, demand_of
from weightcache_daemon.keeper.placement.parking import Parker
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Config, Settings, choose_transport, from_json

log = logging.getLogger(__name__)


class Loads:
    def __init__(
        self,
        state: State,
        options: KeeperOptions,
        watch: Callable[[Coroutine[Any, Any, None]], None],
        nodes: Nodes | None,
    ) -> None:
        """`watch` runs a coroutine in the background, and ends the keeper if that raises."""
        self._state = state
        self._parking = options.parking
        self._warm_up = options.warm_up
        self._nodes = nodes
        self._folder = options.folder
        self._capacities = Capacities(options.warm_up.gpu_bytes)
        self._preparer = Preparer(options.warm_up, state, self._capacities)
        self._lock = asyncio.Lock()
        self._pinned: dict[str, Settings] = {}
        self._exporters = Exporters(watch)
        self.parker = Parker(options.parking, state, self._capacities, self._exporters, self._lock)

    async def adopt(self, settings: Settings, shards: Sequence[Shard]) -> None:
        """Serve what engines have handed back, if it is whole and intact. Otherwise let go of it."""
        self._state.forget_conditions()
        self._state.enter(Stage.VERIFYING)
        if objection := await self._objection_to(settings, shards):
            log.info("Not reusing the weights of %s that an engine holds: %s", settings.component, objection)
            for shard in shards:
                shard.free()
            return
        first = shards[0].manifest
        engine = engine_of(first.fingerprint)
        devices = [engine_device(shard.manifest) for shard in shards]
        transport = choose_transport("cuda", settings.transport)[1] if first.runs_on else first.transport
        self._pinned[settings.component] = settings.pinned(first.fingerprint.source)
        self._show_config(settings.component, first.fingerprint.source, engine, transport, devices)
        self._note_size(settings, devices, sum(shard.size for shard in shards))
        if first.preparation.HasField("placement"):
            self._state.placement = first.preparation.placement
        for shard in shards:
            self._state.add(shard)
        async with BuilderPool() as pool:
            recipe = await self._preparer.recipe(pool)
        await self._prepare_again(shards, recipe)

    async def load(self, components: Sequence[Settings]) -> None:
        """Together where they fit. If they take turns, the first is loaded last, and so is left awake."""
        try:
            await self._load(components)
        except NoRoomError:
            if not self._parking.takes_turns or len(components) == 1:
                raise
            for settings in reversed(components):
                await self._load([settings])

    async def _load(self, components: Sequence[Settings]) -> None:
        """All or none. A component whose bytes are unchanged stays as it is."""
        state = self._state
        async with self._lock, BuilderPool() as pool:
            state.forget_conditions()
            recipe = await self._preparer.recipe(pool)
            sources, configs = {}, []
            for given in components:
                settings = self._pinned.get(given.component, given)
                shards = state.current(settings.component)
                # No kernel can run on what is parked.
                may_stay = len(shards) == settings.ranks and all(
                    not each.parked_in or self._preparer.is_done(each, recipe) for each in shards
                )
                plan = await pool.plan(
                    settings,
                    self._warm_up,
                    shards[0] if may_stay else None,
                    self._show_news,
                    bool(self._nodes),
                )
                self._pinned[settings.component] = settings.pinned(plan.source)
                config = from_json(Config, plan.config)
                if settings.tier == Tier.AUTO and state.placement:
                    is_promoted = state.placement.tiers.get(config.component) == Tier.GPU
                    config = replace(config, on_host=config.on_host and not is_promoted)
                self._show_config(
                    config.component, plan.source, config.engine, config.transport, config.devices
                )
                self._preparer.check(config.devices)
                if plan.unchanged:
                    for shard in shards:
                        shard.manifest.fingerprint.source.CopyFrom(plan.source)
                        save_manifest(self._folder, shard.manifest)
                    try:
                        await self._prepare_again(shards, recipe)
                    except WeightCacheError:
                        self.retire(config.component)  # as if it had failed after a fill
                        raise
                else:
                    sources[config.component] = plan.source
                    configs.append(config)
                    for shard in shards:  # known to be out of date now, whatever the stamps said
                        del shard.manifest.fingerprint.source.files[:]
            if not configs:
                return
            state.forget_conditions()
            state.enter(Stage.LOADING)
            for config in configs:
                log.info("Loading %s with the %s engine", sources[config.component].names[0], config.engine)
            loaded = await pool.load(each for each in configs if each.engine not in SERVERS)

            # The old copy goes only once the new one is known to load and to fit, and before it is filled.
            await self._find_room(components, loaded)
            await self._free_old(each.config.component for each in loaded)
            if loaded:
                state.enter(Stage.FILLING)
                await pool.fill(loaded, state.advance)
            for settings, config in product(components, configs):
                if config.engine in SERVERS and config.component == settings.component:
                    await self._start_engine(pool, settings, config, sources[config.component])
            for shard in pool.shards:
                shard.manifest.fingerprint.source.CopyFrom(sources[shard.key.component])
            await self._wake_for_warm_up(bytes_by_device(pool.shards))
            auto = {each.component for each in components if each.tier == Tier.AUTO}
            await self._preparer.run(pool, recipe, [each for each in configs if each.component in auto])
            shards = await pool.hand_over()
            for config in configs:
                self.retire(config.component)
            for shard in shards:
                save_manifest(self._folder, shard.manifest)
                state.add(shard)
                state.touch(shard.key.component)
                self._exporters.watch(shard)

    def _show_news(self, news: pb.BuilderReport) -> None:
        if news.HasField("progress"):
            self._state.advance(news.progress)
        else:
            self._state.enter(Stage(news.stage))

    async def compare(self, component: str) -> list[pb.Outcome]:
        """Each resident rank against a fresh load, which stays on the host."""
        async with self._lock, BuilderPool() as pool:
            if not (shards := self._state.current(component)):
                return []
            settings = self._pinned[component]
            if revisions := shards[0].manifest.fingerprint.source.revisions:  # the hub may have moved on
                settings = replace(
                    settings, found_as=f"{HUB_SCHEME}{split_hub_name(settings.model)[0]}@{revisions[-1]}"
                )
            with ExitStack() as leases:
                for shard in shards:
                    leases.enter_context(self._state.lease(shard.key))
                is_server = settings.engine in SERVERS
                plan = await pool.plan(settings, self._warm_up, None, lambda _: None, is_server)
                config = from_json(Config, plan.config)
                if is_server:
                    return [await pool.check(shard, config.digest) for shard in shards]
                loaded = await pool.load([config])
                return await all_of(pool.compare(loaded[shard.key.rank], shard) for shard in shards)

    def retire(self, component: str) -> None:
        for shard in self._state.current(component):
            forget_manifest(self._folder, shard.key)
            self._state.retire(shard.key)

    async def close(self) -> None:
        await self._exporters.close()

    async def _free_old(self, components: Iterable[str]) -> None:
        for component in components:
            self.retire(component)
        await self._exporters.reap()

    async def _start_engine(
        self, pool: BuilderPool, settings: Settings, config: Config, source: pb.Source
    ) -> None:
        """It loads straight to the device, so what it needs can only be guessed beforehand."""
        share = source.stored_bytes // len(config.devices)
        await self.parker.make_room(dict.fromkeys(config.devices, share), {config.component})
        if self._nodes:
            place = self._nodes.place
            config = replace(config, nodes=place.nodes, node_rank=place.rank, leader_host=place.leader_host)
        build = partial(pool.start_engine, config, source, self._warm_up, self._state.enter)
        if self._nodes:
            await self._free_old([config.component])  # the nodes could not all try again in step
            self._state.enter(Stage.GATHERING)
            await self._nodes.together(
                key_of([config.digest, source.companions, source.revisions[-1:], config.engine_args]), build
            )
        else:
            await self._build_beside_old(config.component, partial(build, partial(asyncio.sleep, 0)))
        own = (shard.size for shard in pool.shards if shard.key.component == config.component)
        self._note_size(settings, config.devices, sum(own))

    async def _build_beside_old(self, component: str, build: Callable[[], Awaitable[None]]) -> None:
        """The old copy gives way only where the device has no room for both."""
        try:
            await build()
        except WeightCacheError as error:
            old = self._state.current(component)
            if error.reason != DeviceError.OUT_OF_MEMORY or all(self._state.leases_on(at.key) for at in old):
                raise
            log.info("Letting go of the old weights of %s, as the new ones do not fit beside them", component)
            await self._free_old([component])
            await build()

    async def _find_room(self, components: Sequence[Settings], loaded: Sequence[LoadedBuilder]) -> None:
        for each in loaded:
            self._capacities.learn(each.device, each.demand.capacity_bytes)
        for settings in components:
            if own := [each for each in loaded if each.config.component == settings.component]:
                self._note_size(settings, own[0].config.devices, demand_of(own).total())
        replaced = {each.config.component for each in loaded}
        await self.parker.make_room(demand_of(loaded), replaced)
        self._capacities.check(loaded, self._state.staying(replaced))

    async def _wake_for_warm_up(self, beside: Counter[str]) -> None:
        """A pipeline's function needs all its components."""
        if self._warm_up.function:
            await self.parker.wake_beside(beside)

    def _note_size(self, settings: Settings, devices: Sequence[str], size: int) -> None:
        if gpu_ids(devices) and (settings.tier != Tier.GPU or self._parking.takes_turns):
            self._state.host_bytes[settings.component] = size

    async def _prepare_again(self, shards: Sequence[Shard], recipe: str) -> None:
        """Where that is needed. It works on copies, so status shows no result until all are in."""
        if all(self._preparer.is_done(shard, recipe) for shard in shards):
            return
        await self._wake_for_warm_up(Counter())
        async with BuilderPool() as pool:
            pool.borrow(shards)
            await self._preparer.run(pool, recipe)
            for shard, prepared in zip(shards, pool.shards, strict=True):
                shard.manifest.preparation.CopyFrom(prepared.manifest.preparation)
                save_manifest(self._folder, shard.manifest)

    async def _objection_to(self, settings: Settings, shards: Sequence[Shard]) -> str | None:
        if len(shards) != settings.ranks or len({shard.key.generation for shard in shards}) > 1:
            return f"only {len(shards)} of its {settings.ranks} ranks came back"
        try:
            async with BuilderPool() as pool:
                objections = await all_of(pool.objection_to(shard, settings) for shard in shards)
        except WeightCacheError as error:
            return str(error)
        return next(filter(None, objections), None)

    def _show_config(
        self, component: str, source: pb.Source, engine: str, transport: str, devices: Sequence[str]
    ) -> None:
        config = pb.RunningConfig(
            model=source.names[0],
            revision=source.revisions[-1] if source.revisions else "",
            engine=engine,
            transport=transport,
            gpus=gpu_ids(devices),
        )
        self._state.configure(component, config)
