"""A keeper's life: listen, build, serve, drain."""

import asyncio
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from weightcache import caches
from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage, as_failure
from weightcache_daemon.keeper.cache import Cache
from weightcache_daemon.keeper.folder import claim, creating_sockets, forget_manifest
from weightcache_daemon.keeper.leases import listen, serve_leases
from weightcache_daemon.keeper.peers import Access
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.seeder import Seeder
from weightcache_daemon.keeper.services import create_server
from weightcache_daemon.keeper.state import State
from weightcache_daemon.keeper.tasks import cancel, first_of
from weightcache_daemon.settings import Settings, WarmUp
from weightcache_daemon.warmup.seeding import own_token

_LAST_WORDS_SECONDS = 0.1  # for those who wait or watch to hear why the keeper stops


@dataclass(frozen=True)
class KeeperOptions:
    folder: SocketDir
    access: Access
    may_release: bool
    status_address: str | None
    http_address: str | None
    drain_seconds: float
    warm_up: WarmUp


async def run(
    components: Sequence[Settings], options: KeeperOptions, show: Callable[[pb.Status], None]
) -> None:
    """Serve until SIGTERM or SIGINT. Raises WeightCacheError if the weights cannot be served."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each lease takes one
    caches.point_at(options.warm_up.folder)  # builders inherit that
    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)

    async with AsyncExitStack() as stack:
        stack.enter_context(claim(options.folder))
        cache = Cache(components, options.warm_up, options.folder, options.may_release)
        state = cache.state
        stack.push_async_callback(cache.close)  # after the leases, so that ipc engines hear first
        await _listen(stack, cache, options)
        stack.push_async_callback(cancel, asyncio.create_task(_show_changes(state, show)))
        stack.push_async_callback(asyncio.sleep, _LAST_WORDS_SECONDS)
        try:
            await first_of(_serve(cache), signals.acquire())
            # The GPU's reservation ends with this process, so engines get time to let go.
            state.enter(Stage.DRAINING)
            patience = asyncio.sleep(options.drain_seconds)
            await first_of(_until_unleased(state), patience, signals.acquire(), cache.failure())
        except WeightCacheError as error:
            state.fail(as_failure(error))
            raise
        for key in state.shards.keys() - state.retired - set(state.tickets.values()):
            forget_manifest(options.folder, key)  # no engine has it to hand back


async def _listen(stack: AsyncExitStack, cache: Cache, options: KeeperOptions) -> None:
    with creating_sockets(options.access.is_private):
        servers = [create_server(cache.state, options.folder.grpc_target)]
        listener = stack.enter_context(listen(options.folder.lease))
    if options.status_address:
        seeder = Seeder(cache.state, options.warm_up.folder, own_token())
        servers.append(create_server(cache.state, options.status_address, seeder))
    if options.http_address:
        from weightcache_daemon.keeper import web

        await stack.enter_async_context(web.serving(cache.state, options.http_address))
    for server in servers:
        await server.start()
        stack.push_async_callback(server.stop, None)
    stack.push_async_callback(cancel, asyncio.create_task(serve_leases(listener, cache, options.access)))


async def _serve(cache: Cache) -> None:
    await cache.start()
    await cache.failure()


async def _show_changes(state: State, show: Callable[[pb.Status], None]) -> None:
    async for _ in state.changes():
        show(status_of(state))


async def _until_unleased(state: State) -> None:
    async for _ in state.changes():
        if not state.tickets:
            return
