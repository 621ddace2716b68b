"""Which shard an engine gets, and when a component must be loaded again first."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from weightcache.checkpoint.changes import changed_file, is_being_copied
from weightcache.errors import CacheMissError, SettingsError, UnavailableError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import RANK_NEEDED
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.status import Stage, as_failure
from weightcache.tasks import cancel, within
from weightcache_daemon.keeper.builds.loads import Loads
from weightcache_daemon.keeper.builds.nodes import Nodes
from weightcache_daemon.keeper.folder import forget_manifest
from weightcache_daemon.keeper.options import KeeperOptions
from weightcache_daemon.keeper.outcomes import for_each
from weightcache_daemon.keeper.recall import Recall
from weightcache_daemon.keeper.report import RELEASED
from weightcache_daemon.keeper.shards import Key, Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Settings

log = logging.getLogger(__name__)

# Is told the stage, again and again, while a caller waits.
Tell = Callable[[str], None]
_RETRY_SECONDS = 30.0
_HANG_UP_SECONDS = 60.0  # a loader may be importing torch, and starting CUDA
_COPY_POLL_SECONDS = 0.25


class Cache:
    def __init__(
        self, components: Sequence[Settings], options: KeeperOptions, state: State, nodes: Nodes | None
    ) -> None:
        self._nodes = nodes
        self._settings = {each.component: each for each in components}
        self._options = options
        self.state = state
        self.recall = Recall(options.folder, components)
        self._loads = Loads(state, options, self._watch, nodes)
        self._parker = self._loads.parker
        self._changes: dict[str, str | None] = {}  # so that many engines make one line in the log
        self._old_news: set[tuple[str, str]] = set()
        # Why each component's last load failed, even if what is resident is still right.
        self._failed: dict[str, pb.Failure] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    async def start(self) -> None:
        """Raises if a component cannot be served. Later loads that fail leave the keeper running."""
        await self.recall.wait()
        for component, settings in self._settings.items():
            if shards := self.recall.hand_over(component):
                await self._loads.adopt(settings, shards)
        needed = [
            settings
            for component, settings in self._settings.items()
            if not self.state.current(component) or await self._has_changed(component)
        ]
        for settings in needed:
            await self._await_copy(settings.component)
        if needed:
            await self._loads.load(needed)
        self.state.end_load(self._settings)
        self._watch(self._retry_stale())
        self._watch(self._parker.park_the_idle())
        if self._nodes:
            self._watch(self._nodes.stand_by(self._rebuild))

    async def failure(self) -> None:
        """Raises what ends the keeper, once that happens."""
        raise await self._errors.get()

    async def close(self) -> None:
        await cancel(*self._tasks)
        await self._loads.close()
        if self._nodes:
            await self._nodes.close()
        self.recall.close()
        if self.state.failure:  # it may linger; the manifests stay, for its successor
            for key in list(self.state.shards):
                self.state.retire(key)

    async def shard_for(self, wanted: pb.Acquire, tell: Tell) -> Shard:
        """One that matches its files as they were at some time during this call. Lease it with no await."""
        component = wanted.component
        self._check_known(component)
        ranks = self._settings[component].ranks
        if wanted.rank >= ranks:
            raise CacheMissError(f"rank: wanted {wanted.rank}, cached {' and '.join(map(str, range(ranks)))}")
        await self._await_loads([component], tell)
        with self._parker.wanting(component):
            if self._is_news(component, wanted.moved_to):
                await self._reload([component], tell, self._failed)
                self._old_news.add((component, wanted.moved_to))
            # The first load may be one that had read the files before this call. The second cannot be.
            for _ in range(2):
                changed = await self._has_changed(component)
                if not (changed or component in self.state.problems or component in self.state.loading):
                    break
                await self._reload([component], tell, self.state.problems)
            while self.state.is_parked(component):
                self._pick(wanted, ranks)  # nothing is woken for a miss
                tell(Stage.WAKING)
                await self._wake(component)
                await self._await_loads([component], tell)
            self._check_open()
            return self._pick(wanted, ranks)

    def unchecked_shard(self, wanted: pb.Acquire) -> Shard | None:
        """What `shard_for` would give, if only a change of its files could still stand in the way."""
        state, name = self.state, wanted.component
        if wanted.moved_to or not state.ready or not state.current(name) or state.is_parked(name):
            return None
        with suppress(WeightCacheError):
            return self._pick(wanted, self._settings[name].ranks)
        return None

    async def is_current(self, shard: Shard) -> bool:
        return not await self._has_changed(shard.key.component) and shard is self.unchecked_shard(
            pb.Acquire(component=shard.key.component, rank=shard.key.rank)
        )

    async def park(self, names: Sequence[str], tell: Tell) -> list[pb.Outcome]:
        return await for_each(await self._chosen(names, tell), self._parker.park)

    async def wake(self, names: Sequence[str], tell: Tell) -> list[pb.Outcome]:
        """None of them gives way to another."""
        chosen = await self._chosen(names, tell)
        with ExitStack() as stack:
            for name in chosen:
                stack.enter_context(self._parker.wanting(name))
            return await for_each(chosen, self._wake)

    async def reload(self, tell: Tell) -> list[pb.Outcome]:
        """Reads every byte, so it also finds what the stamps do not show, and resolves hub names again."""
        components = list(self._settings)
        await self._await_loads(components, tell)
        before = set(self.state.shards)
        await self._reload(components, tell, self._failed)
        shards = self.state.all_current()
        return [pb.Outcome(key=shard.manifest.key, replaced=shard.key not in before) for shard in shards]

    async def verify(self, tell: Tell) -> list[pb.Outcome]:
        await self._await_loads(list(self._settings), tell)

        async def verify(component: str) -> list[pb.Outcome]:
            with self._parker.wanting(component):
                await self._parker.wake(component)
                found = await self._loads.compare(component)
            if any(outcome.damaged for outcome in found):
                log.info("The memory of %s is damaged", component)
                self._loads.retire(component)
                self._begin_load(component)
            return found

        if not (outcomes := await for_each(list(self._settings), verify)):
            raise UnavailableError("nothing is resident; run `weightcache reload`")
        return outcomes

    def release(self, key: Key) -> bool:
        state = self.state
        is_current = key in state.shards and key not in state.retired and key.component not in state.loading
        if not (self._options.may_release and is_current) or state.leases_on(key):
            return False
        forget_manifest(self._options.folder, key)
        state.release(key)
        return True

    async def _wake(self, component: str) -> list[pb.Outcome]:
        """It goes on even if the engine that caused it gives up, or a short timeout would never be met."""
        done: asyncio.Future[list[pb.Outcome] | WeightCacheError] = asyncio.Future()

        async def wake() -> None:
            try:
                done.set_result(await self._parker.wake(component))
            except WeightCacheError as error:
                done.set_result(error)

        self._watch(wake())
        if isinstance(result := await asyncio.shield(done), WeightCacheError):
            raise result
        return result

    async def _chosen(self, names: Sequence[str], tell: Tell) -> list[str]:
        for name in names:
            self._check_known(name)
        await self._await_loads(list(self._settings), tell)
        shards = self.state.all_current()
        with_gpu = (shard.key.component for shard in shards if shard.is_on_gpu or shard.parked_in)
        if not (chosen := list(dict.fromkeys(names or with_gpu))):
            raise SettingsError("it has no weights on a GPU, so there is nothing to park or wake")
        return chosen

    def _check_known(self, component: str) -> None:
        if component not in self._settings:
            raise CacheMissError(
                f"it has no component {component!r}, only {', '.join(map(repr, self._settings))}"
            )

    def _pick(self, wanted: pb.Acquire, ranks: int) -> Shard:
        shards = self.state.current(wanted.component)
        gpus = self.state.configs[wanted.component].gpus[:]  # by rank, where each has its own
        if ranks == 1 or wanted.HasField("rank"):
            rank = wanted.rank
        elif len(gpus) == ranks and wanted.device in gpus:
            rank = gpus.index(wanted.device)
        else:
            places = ", ".join(
                f"rank {shard.key.rank} on {engine_device(shard.manifest)}" for shard in shards
            )
            raise CacheMissError(
                f"{wanted.component!r} has {places}, and the engine is on {wanted.device}; pass rank=",
                reason=None if wanted.device else RANK_NEEDED,
            )
        for shard in shards:
            if shard.key.rank == rank:
                return shard
        raise UnavailableError(RELEASED.message, reason=RELEASED.reason)

    def _is_news(self, component: str, commit: str) -> bool:
        """Only once, as an engine's hub cache may know a commit that this keeper cannot reach."""
        if not commit or (component, commit) in self._old_news:
            return False
        revisions = [shard.manifest.fingerprint.source.revisions for shard in self.state.current(component)]
        return bool(revisions and revisions[0] and commit not in revisions[0])

    async def _has_changed(self, component: str) -> bool:
        if not (shards := self.state.current(component)):
            return False
        # In a thread, as a network file system can take any time.
        name = await asyncio.to_thread(changed_file, shards[0].manifest.fingerprint.source)
        if name and self._changes.get(component) != name:
            log.info("%s of %s has changed", name, component)
        self._changes[component] = name
        return bool(name)

    async def _await_copy(self, component: str) -> None:
        """A load in the middle of one would find whole files, of two models."""
        for shard in self.state.current(component)[:1]:
            source = shard.manifest.fingerprint.source
            if await asyncio.to_thread(is_being_copied, source):
                log.info("Waiting, as only some shards of %s have been replaced", component)
                while await asyncio.to_thread(is_being_copied, source):
                    await asyncio.sleep(_COPY_POLL_SECONDS)

    async def _reload(
        self, components: Sequence[str], tell: Tell, failures: Mapping[str, pb.Failure]
    ) -> None:
        self._check_open()
        for component in components:
            self._begin_load(component)
        await self._await_loads(components, tell)
        for failure in filter(None, map(failures.get, components)):
            raise UnavailableError(f"it cannot reload: {failure.message}", reason=failure.reason)

    async def _retry_stale(self) -> None:
        """Or a keeper would stay unready, with its files mended, until an engine happened to attach."""
        while self.state.stage != Stage.DRAINING:
            for component in self.state.problems:
                self._begin_load(component)
            await asyncio.sleep(_RETRY_SECONDS)

    def _rebuild(self) -> None:
        """Another node has no weights, and its engine cannot start without one here."""
        for component in self._settings.keys() - self.state.loading:
            self._loads.retire(component)
            self._begin_load(component)

    def _begin_load(self, component: str) -> None:
        """It goes on even if the engine that caused it gives up."""
        settings = self._settings[component]

        async def load() -> None:
            self._failed.pop(component, None)
            problem = None
            try:
                await self._await_copy(component)
                # An unconfirmed loader is about to let go of the old weights, whose room the new may need.
                with suppress(asyncio.TimeoutError):
                    await within(self.state.until(lambda: not self.state.unconfirmed), _HANG_UP_SECONDS)
                await self._loads.load([settings])
            except WeightCacheError as error:
                log.info("Cannot reload %s: %s", component, error)
                self._failed[component] = as_failure(error)
                if len(self.state.current(component)) < settings.ranks or await self._has_changed(component):
                    problem = self._failed[component]
            self.state.end_load([component], problem)

        if component not in self.state.loading:
            self.state.begin_load(component)
            self._watch(load())

    async def _await_loads(self, components: Sequence[str], tell: Tell) -> None:
        async for _ in self.state.changes():
            self._check_open()
            if self.state.loading.isdisjoint(components):
                return
            tell(self.state.stage)

    def _check_open(self) -> None:
        if failure := self.state.failure:
            raise UnavailableError(failure.message, reason=failure.reason)
        if self.state.stage == Stage.DRAINING:
            raise UnavailableError("it is shutting down; attach to its successor", reason=Stage.DRAINING)

    def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run it in the background. If it raises, the keeper ends."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._errors.put_nowait(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
