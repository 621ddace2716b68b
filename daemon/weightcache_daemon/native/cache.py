"""Keeps an engine's own daemon running on the model as it is now, and says so in our usual terms."""

import asyncio
import json
import logging
import os
import secrets
import time
from collections.abc import Callable

from weightcache.caches import key_of
from weightcache.errors import DeviceError, SettingsError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import DTYPE, PIPELINE, TENSOR
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage, Untuned, as_failure, untuned
from weightcache.restarts import next_delay
from weightcache_daemon.errors import DaemonError
from weightcache_daemon.keeper.group import NODES_DIFFER, Follower, Leader, Round, RoundEndedError
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.keeper.tasks import cancel, first_of
from weightcache_daemon.native import folders, workers
from weightcache_daemon.native.base import Engine, Start
from weightcache_daemon.native.engines import engine_for
from weightcache_daemon.native.process import Process, running
from weightcache_daemon.native.room import Room
from weightcache_daemon.settings import Autotune, Settings, Span, WarmUp
from weightcache_daemon.sources.changes import changed_file

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STALE_SECONDS = 5.0


class NativeCache:
    def __init__(
        self,
        settings: Settings,
        warm_up: WarmUp,
        span: Span,
        folder: SocketDir,
        group: Leader | Follower,
        state: State,
    ) -> None:
        self.state = state
        self.engine_name = settings.engine
        self.room = Room(state)
        self._settings, self._warm_up, self._span = settings, warm_up, span
        self._folder, self._group = folder, group
        self._launch = pb.Launch()
        self._has_served = False
        self._files_changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def generation(self) -> str | None:
        """Of the daemon that runs, once it has loaded."""
        return next((shard.key.generation for shard in self.state.current(DEFAULT_COMPONENT)), None)

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep_running())

    async def failure(self) -> None:
        assert self._task
        await asyncio.shield(self._task)

    async def close(self) -> None:
        await cancel(*filter(None, [self._task]))

    async def launch(self, tell: Callable[[str], None]) -> pb.Launch:
        """Once the daemon is ready, and holds what the files hold now."""
        async for _ in self.state.changes():
            if self.state.ready:
                if not await asyncio.to_thread(changed_file, self._launch.source):
                    if self.state.ready:
                        break
                elif self.state.ready:
                    self.state.begin_load(DEFAULT_COMPONENT)
                    self._files_changed.set()
            tell(self.state.stage)
        granted = pb.Launch()
        granted.CopyFrom(self._launch)
        granted.source.ClearField("files")  # they may not fit in a frame
        granted.source.ClearField("checksums")
        return granted

    async def _keep_running(self) -> None:
        if self._warm_up.function:
            raise SettingsError(f"{self.engine_name}'s daemon runs no warm-up function; remove it")
        folders.clear(self._folder)
        self._adopt(await self._plan())
        delay = 0.0
        while self.state.stage != Stage.DRAINING:
            began, self._has_served, may_be_behind = time.monotonic(), False, False
            try:
                await self._round()
            except RoundEndedError as error:
                log.info("Starting the daemon again with the other nodes: %s", error)
                may_be_behind = error.reason == NODES_DIFFER  # a branch on the hub can move
            except DaemonError as error:
                # An estimate of the room can be wrong. No other failure is worth a serving engine.
                is_full = error.reason == DeviceError.OUT_OF_MEMORY
                if not (self._has_served or (is_full and await self.room.stop_one(str(error)))):
                    raise
                log.info("Starting the daemon again: %s", error)
            await asyncio.sleep(delay := next_delay(delay, time.monotonic() - began))
            changed = await asyncio.to_thread(changed_file, self._launch.source)
            if changed or may_be_behind:
                self._adopt(await self._plan_until_whole())
        await asyncio.Future()

    async def _round(self) -> None:
        launch, engine = self._launch, engine_for(self._launch, self._folder)
        launch.key.CopyFrom(pb.ShardKey(generation=secrets.token_hex(8), component=DEFAULT_COMPONENT))
        await self.room.make(launch, _share(engine))
        this = Round(key_of([_identity(launch), launch.version, launch.transport, list(launch.arguments)]))
        with folders.fresh(self._folder, engine):
            await first_of(self._group.attend(this), self._run(engine, this))

    async def _run(self, engine: Engine, this: Round) -> None:
        """Returns when the files hold another model."""
        if self._span.nodes > 1:
            self.state.enter(Stage.GATHERING)
        await this.started.wait()
        self.state.enter(Stage.LOADING)
        start = Start(self._span.leader_host, self._warm_up.timeout)
        environment = engine.environment(self._warm_up.folder)
        log.info("Loading %s with %s %s's daemon", engine.model, self.engine_name, engine.launch.version)
        async with running(
            engine.options.dialect.title, engine.daemon_command(start), environment
        ) as process:
            try:
                await first_of(process.failure(), self._await_load(engine, start, process))
                if await asyncio.to_thread(changed_file, engine.launch.source):
                    return  # it may have read some of each
                this.loaded_here = True
                await first_of(process.failure(), this.loaded_everywhere.wait())
                self._publish(engine)
                await first_of(process.failure(), self._watch(engine, process), self._follow_files())
            finally:
                self._withdraw()

    async def _await_load(self, engine: Engine, start: Start, process: Process) -> None:
        deadline = time.monotonic() + start.seconds
        while not engine.serves():
            if time.monotonic() > deadline:
                raise process.error(f"was not ready in {start.seconds:g} s (the warm-up's timeout)")
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self, engine: Engine, process: Process) -> None:
        while engine.serves():
            await asyncio.sleep(4 * _POLL_SECONDS)
        raise process.error("has lost a rank")

    async def _follow_files(self) -> None:
        """Returns once they hold another model. Files that were only touched cost no load."""
        while True:
            await self._files_changed.wait()
            self._files_changed.clear()
            found = await self._plan_until_whole()
            if _identity(found) != _identity(self._launch):
                return self._adopt(found)
            self._launch.source.CopyFrom(found.source)
            self.state.end_load([DEFAULT_COMPONENT])

    async def _plan(self) -> pb.Launch:
        return await workers.plan(self._settings, self._span, self.state.enter)

    async def _plan_until_whole(self) -> pb.Launch:
        """A model that is being replaced must not cost running engines their daemon."""
        while True:
            try:
                found = await self._plan()
                self.state.begin_load(DEFAULT_COMPONENT)
                return found
            except WeightCacheError as error:
                self.state.end_load([DEFAULT_COMPONENT], as_failure(error))
            await asyncio.sleep(_STALE_SECONDS)

    def _adopt(self, launch: pb.Launch) -> None:
        launch.cache_dir = os.fsencode(self._warm_up.cache_dir)
        if self._warm_up.autotune == Autotune.OFF:
            launch.untuned.CopyFrom(untuned(Untuned.OFF, "autotuning is off"))
        self._warm_up.check_tuned(launch.untuned)
        self._launch, source = launch, launch.source
        self._settings = self._settings.pinned(source)
        config = pb.RunningConfig(
            model=source.names[0],
            revision=source.revisions[-1] if source.revisions else "",
            engine=launch.engine,
            transport=launch.transport,
            gpus=launch.gpus,
            dtype=launch.dtype
            if engine_for(launch, self._folder).options.get(DTYPE) in (None, "auto")
            else "",
        )
        self.state.configure(DEFAULT_COMPONENT, config)

    def _publish(self, engine: Engine) -> None:
        launch, tuning = engine.launch, pb.Tuning(verdict=engine.launch.untuned)
        for index, gpu in enumerate(launch.gpus):
            manifest = pb.Manifest(
                key=launch.key,
                fingerprint=pb.Fingerprint(
                    source=launch.source, traits={"digest": json.dumps(launch.digest)}
                ),
                device=gpu,
                segments=[pb.Segment(size=_share(engine))],
                preparation=pb.Preparation(tuning=tuning, clean_up=pb.CleanUp(verdict=engine.CLEAN_UP)),
            )
            manifest.key.rank = launch.node_rank * len(launch.gpus) + index
            self.state.add(Shard(pb.ManifestReply(manifest=manifest), ()))
        launch.key.rank = launch.node_rank * len(launch.gpus)
        self._has_served = True
        self.state.end_load([DEFAULT_COMPONENT])

    def _withdraw(self) -> None:
        self.state.begin_load(DEFAULT_COMPONENT)
        for shard in self.state.current(DEFAULT_COMPONENT):
            self.state.retire(shard.key)


def _identity(launch: pb.Launch) -> list[str]:
    return [launch.digest, launch.source.companions, *launch.source.revisions[-1:]]


def _share(engine: Engine) -> int:
    """Of the checkpoint's bytes, for each GPU. The daemon's command line does not tell what it holds."""
    return engine.launch.source.stored_bytes // (engine.options.size(TENSOR) * engine.options.size(PIPELINE))
