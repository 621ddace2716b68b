"""A keeper's life: listen, build, serve, and then drain or linger."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

import grpc

from weightcache.errors import SettingsError, WeightCacheError, summary
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.services import GET_TABLE, MEET
from weightcache.protocol.status import Stage, as_failure
from weightcache.protocol.tls import Identity
from weightcache.tasks import cancel, first_of
from weightcache.tuning import caches
from weightcache_daemon.keeper.builds.nodes import Nodes
from weightcache_daemon.keeper.builds.rounds import FollowerNode, LeaderNode
from weightcache_daemon.keeper.cache import Cache
from weightcache_daemon.keeper.folder import claim, creating_sockets, forget_manifest
from weightcache_daemon.keeper.options import KeeperOptions
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.servers.leases import listen, serve_leases
from weightcache_daemon.keeper.servers.seeder import get_table
from weightcache_daemon.keeper.servers.services import Methods, health_server, local_server, status_server
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Settings

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.1  # for those who wait or watch to hear why the keeper stops
_CALLS_SECONDS = 1.0


class _StopSignals:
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
    signals, state = _StopSignals(), State(each.component for each in components)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(_let_calls_end)
        can_tell_failure = False
        group = LeaderNode(options.place.nodes) if options.place.rank == 0 else FollowerNode(options.place)
        try:
            if options.status_address:  # first, so that it can tell of any other failure
                methods: Methods = {GET_TABLE: partial(get_table, state, options.warm_up.folder)}
                if isinstance(group, LeaderNode):
                    methods[MEET] = group.meet
                await _start(stack, status_server(state, options.status_address, methods, Identity.own()))
                can_tell_failure = True
            if options.health_address:
                await _start(stack, health_server(state, options.health_address))
            options = replace(options, folder=stack.enter_context(claim(options.folder)))
            with creating_sockets(options.access.is_private):
                server = local_server(state, options.folder.grpc_target)
                listener = stack.enter_context(listen(options.folder.lease))
            await _start(stack, server)
            can_tell_failure = True
            if options.http_address:
                from weightcache_daemon.keeper.servers import web

                await stack.enter_async_context(web.serving(state, options.http_address))
            stack.push_async_callback(cancel, asyncio.create_task(_show_changes(state, show)))
            nodes = Nodes(options.place, group) if options.place.nodes > 1 else None
            await _keep(Cache(components, options, state, nodes), listener, options, signals)
        except Exception as error:
            if can_tell_failure:
                await _linger(state, error, options.linger_seconds, signals)
            raise


async def run_failed(error: WeightCacheError, status_address: str, linger_seconds: float) -> None:
    """Only linger, for a keeper whose settings are wrong."""
    signals, state = _StopSignals(), State([DEFAULT_COMPONENT])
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


async def _keep(cache: Cache, listener: socket.socket, options: KeeperOptions, signals: _StopSignals) -> None:
    state = cache.state
    async with AsyncExitStack() as stack:
        stack.push_async_callback(cache.close)  # after the leases, so that ipc engines hear first
        stack.enter_context(listener)  # from then on engines wait for the next keeper
        stack.push_async_callback(cancel, asyncio.create_task(serve_leases(listener, cache, options.access)))
        stack.push_async_callback(asyncio.sleep, _LAST_WORDS_SECONDS)
        try:
            await first_of(_serve(cache), signals.first.wait())
            # The GPU's reservation ends with this process, so engines get time to let go.
            state.enter(Stage.DRAINING)
            patience = asyncio.sleep(options.drain_seconds)
            unused = state.until(lambda: not (state.tickets or state.holds))
            await first_of(unused, patience, signals.second.wait(), cache.failure())
        except Exception as error:
            state.fail(_failure(error))
            raise
        for key in state.shards.keys() - state.retired - set(state.tickets.values()):
            forget_manifest(options.folder, key)  # no engine has it to hand back


async def _linger(state: State, error: Exception, seconds: float, signals: _StopSignals) -> None:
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
