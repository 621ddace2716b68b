"""A keeper's life: listen, build, serve, drain."""

import asyncio
import signal
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage
from weightcache_daemon.builder.job import Job
from weightcache_daemon.keeper.builders import Builder, start_builder
from weightcache_daemon.keeper.folder import claim, creating_for, save_manifest
from weightcache_daemon.keeper.leases import listen, serve_leases
from weightcache_daemon.keeper.recall import Recall
from weightcache_daemon.keeper.services import create_server
from weightcache_daemon.keeper.state import State
from weightcache_daemon.keeper.tasks import cancel, first_of
from weightcache_daemon.settings import Settings

_LAST_WORDS_SECONDS = 0.1  # for those who wait or watch to hear why the keeper stops


@dataclass(frozen=True)
class KeeperOptions:
    folder: SocketDir
    any_user: bool
    status_address: str | None
    drain_seconds: float


async def run(settings: Settings, options: KeeperOptions, show: Callable[[pb.Status], None]) -> None:
    """Serve until SIGTERM or SIGINT. Raises WeightCacheError if the weights cannot be served."""
    state = State()
    job = Job(settings, generation=uuid.uuid4().hex, component=DEFAULT_COMPONENT, rank=0)
    saved_manifest = options.folder.manifest(job.key)
    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)

    async with AsyncExitStack() as stack:
        stack.enter_context(claim(options.folder))
        recall = Recall(saved_manifest)
        await _listen(stack, state, recall, options)
        stack.push_async_callback(cancel, asyncio.create_task(_show_changes(state, show)))
        builder = await stack.enter_async_context(start_builder(replace(job, offer=await recall.offer())))
        stack.push_async_callback(asyncio.sleep, _LAST_WORDS_SECONDS)
        try:
            await first_of(_serve(builder, state, options.folder), signals.acquire())
        except WeightCacheError as error:
            state.fail(pb.Failure(reason=error.reason, message=str(error)))
            raise
        # The GPU's reservation ends with this process, so engines get time to let go.
        state.enter(Stage.DRAINING)
        await first_of(_until_unleased(state), asyncio.sleep(options.drain_seconds), signals.acquire())
        if state.shards and not state.leases:
            saved_manifest.unlink(missing_ok=True)  # no engine has anything to hand back


async def _listen(stack: AsyncExitStack, state: State, recall: Recall, options: KeeperOptions) -> None:
    with creating_for(options.any_user):
        servers = [create_server(state, options.folder.grpc_target, with_manifests=True)]
        listener = stack.enter_context(listen(options.folder.lease))
    if options.status_address:
        servers.append(create_server(state, options.status_address, with_manifests=False))
    for server in servers:
        await server.start()
        stack.push_async_callback(server.stop, None)
    stack.push_async_callback(cancel, asyncio.create_task(serve_leases(listener, state, recall)))


async def _serve(builder: Builder, state: State, folder: SocketDir) -> None:
    shard = await builder.result(state)
    save_manifest(folder, shard.published.manifest)
    state.add(shard)
    state.enter(Stage.READY)
    if shard.needs_exporter:
        raise await builder.death()
    await asyncio.Future()


async def _show_changes(state: State, show: Callable[[pb.Status], None]) -> None:
    async for _ in state.changes():
        show(state.status())


async def _until_unleased(state: State) -> None:
    async for _ in state.changes():
        if not state.leases:
            return
