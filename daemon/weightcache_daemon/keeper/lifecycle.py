"""A keeper's life: listen, build, serve, and then drain or linger."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import grpc

from weightcache.errors import SettingsError, WeightCacheError, summary
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.services import GET_TABLE, MEET
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage, as_failure
from weightcache.protocol.tls import Identity
from weightcache.tasks import cancel, first_of
from weightcache.tuning import caches
from weightcache_daemon.keeper.builds.nodes import Nodes
from weightcache_daemon.keeper.builds.rounds import FollowerNode, LeaderNode
from weightcache_daemon.keeper.cache import Cache
from weightcache_daemon.keeper.folder import claim, creating_sockets, forget_manifest
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.servers.leases import Session, listen, serve_leases
from weightcache_daemon.keeper.servers.peers import AllowedUsers
from weightcache_daemon.keeper.servers.seeder import Seeder
from weightcache_daemon.keeper.servers.services import Methods, health_server, local_server, status_server
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import NodePlace, Parking, Settings, WarmUp

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.1  # for those who wait or watch to hear why the keeper stops
_CALLS_SECONDS = 1.0


@dataclass(frozen=True)
class KeeperOptions:
    folder: SocketDir
    access: AllowedUsers
    may_release: bool
    status_address: str | None
    health_address: str | None
    http_address: str | None
    drain_seconds: float
    linger_seconds: float
    warm_up: WarmUp
    parking: Parking
    place: NodePlace


class _Signals:
    """SIGTERM and SIGINT."""

    def __init__(self) -> None:
        self.first, self.second = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._count)

    def _count(self) -> None:
        (self.second if self.first.is_set() else self.first).set()


async def run(
    components: Sequence[Settings], options: KeeperOptions, show: Callable[[pb.Status], None]
) -> None:
    """Serve until SIGTERM or SIGINT. Raises WeightCacheError if the weights cannot be served."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each lease takes one
    caches.point_at(options.warm_up.folder)  # builders inherit that
    signals, state = _Signals(), State(each.component for each in components)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(_let_calls_end)
        answers = False
        group = LeaderNode(options.place.nodes) if options.place.rank == 0 else FollowerNode(options.place)
        try:
            if options.status_address:  # first, so that it can tell of any other failure
                seeder = Seeder(state, options.warm_up.folder)
                methods: Methods = {GET_TABLE: seeder.get_table}
                if isinstance(group, LeaderNode):
                    methods[MEET] = group.meet
                await _start(stack, status_server(state, options.status_address, methods, Identity.own()))
                answers = True
            if options.health_address:
                await _start(stack, health_server(state, options.health_address))
            folder = stack.enter_context(claim(options.folder))
            with creating_sockets(options.access.is_private):
                server = local_server(state, folder.grpc_target)
                listener = stack.enter_context(listen(folder.lease))
            await _start(stack, server)
            answers = True
            if options.http_address:
                from weightcache_daemon.keeper.servers import web

                await stack.enter_async_context(web.serving(state, options.http_address))
            stack.push_async_callback(cancel, asyncio.create_task(_show_changes(state, show)))
            nodes = Nodes(options.place, group) if options.place.nodes > 1 else None
            cache = Cache(
                components, options.warm_up, folder, options.may_release, state, options.parking, nodes
            )
            await _keep(cache, listener, replace(options, folder=folder), signals)
        except Exception as error:
            if answers:
                await _linger(state, error, options.linger_seconds, signals)
            raise


async def run_failed(error: WeightCacheError, status_address: str, linger_seconds: float) -> None:
    """Only linger, for a keeper whose settings are wrong."""
    signals, state = _Signals(), State([DEFAULT_COMPONENT])
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_let_calls_end)
        with suppress(SettingsError):  # a busy port must not hide the first error
            await _start(stack, status_server(state, status_address, {}, Identity.own()))
            await _linger(state, error, linger_seconds, signals)


async def _start(stack: AsyncExitStack, server: grpc.aio.Server) -> None:
    await server.start()
    stack.push_async_callback(server.stop, None)


async def _let_calls_end() -> None:
    """A stopped server's streams end a moment later. gRPC prints a traceback if the loop cancels them."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=_CALLS_SECONDS)


async def _keep(cache: Cache, listener: socket.socket, options: KeeperOptions, signals: _Signals) -> None:
    def attend(connection: socket.socket) -> Coroutine[Any, Any, None]:
        return Session(connection, cache, options.access).run()

    state = cache.state
    async with AsyncExitStack() as stack:
        stack.push_async_callback(cache.close)  # after the leases, so that ipc engines hear first
        stack.enter_context(listener)  # from then on engines wait for the next keeper
        stack.push_async_callback(cancel, asyncio.create_task(serve_leases(listener, attend)))
        stack.push_async_callback(asyncio.sleep, _LAST_WORDS_SECONDS)
        try:
            await first_of(_serve(cache), signals.first.wait())
            # The GPU's reservation ends with this process, so engines get time to let go.
            state.enter(Stage.DRAINING)
            patience = asyncio.sleep(options.drain_seconds)
            await first_of(_until_unused(state), patience, signals.second.wait(), cache.failure())
        except Exception as error:
            state.fail(_failure(error))
            raise
        for key in state.shards.keys() - state.retired - set(state.tickets.values()):
            forget_manifest(options.folder, key)  # no engine has it to hand back


async def _linger(state: State, error: Exception, seconds: float, signals: _Signals) -> None:
    state.fail(failure := _failure(error))
    if seconds and not signals.first.is_set():
        log.info("Failed, and exiting in %g s: %s: %s", seconds, failure.reason, failure.message)
        await first_of(asyncio.sleep(seconds), signals.first.wait())


def _failure(error: Exception) -> pb.Failure:
    return as_failure(error if isinstance(error, WeightCacheError) else WeightCacheError(summary(error)))


async def _serve(cache: Cache) -> None:
    await cache.start()
    await cache.failure()


async def _show_changes(state: State, show: Callable[[pb.Status], None]) -> None:
    async for _ in state.changes():
        show(status_of(state))


async def _until_unused(state: State) -> None:
    async for _ in state.changes():
        if not (state.tickets or state.holds):
            return
