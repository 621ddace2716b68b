"""The keeper's side of leases: hands out descriptors, and counts the connections that hold them."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from weightcache.errors import ProtocolError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, MAX_LEASE_FRAME, FrameSocket, close_all
from weightcache.protocol.status import as_failure
from weightcache.tasks import cancel, first_of
from weightcache_daemon.keeper.cache import Cache, Tell
from weightcache_daemon.keeper.frames import receive, send
from weightcache_daemon.keeper.outcomes import PartlyDoneError
from weightcache_daemon.keeper.servers.peers import AllowedUsers, Peer
from weightcache_daemon.keeper.shards import Key, Shard

log = logging.getLogger(__name__)

Command = Callable[[Tell], Awaitable[list[pb.Outcome]]]
_GREETING_SECONDS = 10.0
# The tenants of an earlier keeper have this long to come back, before any is told that it is alone.
_RETURN_SECONDS = 2.0
_MAX_COPIES = 64  # stamps remembered for one shard


def listen(path: Path) -> socket.socket:
    listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


async def serve_leases(listener: socket.socket, cache: Cache, access: AllowedUsers) -> None:
    """Runs until it is cancelled, which closes every lease."""
    sessions: set[asyncio.Task[None]] = set()
    try:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a lease: %s", error.strerror)
                await asyncio.sleep(1)
                continue
            session = asyncio.create_task(_Session(connection, cache, access).run())
            sessions.add(session)
            session.add_done_callback(sessions.discard)
    finally:
        await cancel(*sessions)


class _Session:
    def __init__(self, connection: socket.socket, cache: Cache, access: AllowedUsers) -> None:
        self._frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        self._cache = cache
        self._state = cache.state
        self._access = access
        self._told = ""
        self._shard: Shard | None = None
        self._hand_off: asyncio.Future[pb.HandOff] = asyncio.Future()

    async def run(self) -> None:
        # A peer that is silent, gone or too slow to take a frame loses its connection, and no more.
        with contextlib.closing(self._frames), contextlib.suppress(OSError):
            greeting = await self._greeting()
            try:
                if greeting.HasField("tally"):
                    self._access.check(Peer.of(self._frames.socket))
                    self._state.add_tally(greeting.tally)
                else:
                    await first_of(self._admit(greeting), self._until_closed())
            except WeightCacheError as error:
                self._send(pb.LeaseFrame(refusal=as_failure(error)))

    def _admit(self, greeting: pb.LeaseFrame) -> Coroutine[Any, Any, None]:
        """Checks the peer before anything more is read from it, and returns the answer to its greeting."""
        peer, asks = Peer.of(self._frames.socket), greeting.WhichOneof("body")
        commands: dict[str | None, Command] = {
            "reload": self._cache.reload,
            "verify": self._cache.verify,
            "park": partial(self._cache.park, greeting.park.names),
            "wake": partial(self._cache.wake, greeting.wake.names),
        }
        if greeting.version != LEASE_VERSION:
            raise ProtocolError(
                f"the loader speaks lease version {greeting.version} and the keeper {LEASE_VERSION}; "
                "use one release of weightcache for both"
            )
        if asks not in ("acquire", "resume", "tenant", *commands):
            raise ProtocolError("it does not know this request; upgrade weightcache for the keeper")
        if asks in commands:
            peer.check_is_owner()
            return self._command(commands[asks])
        self._access.check(peer)
        if asks == "tenant":
            return self._tell_of_tenants(greeting.tenant)
        return self._grant(greeting.acquire) if asks == "acquire" else self._resume(greeting.resume)

    async def _grant(self, wanted: pb.Acquire) -> None:
        unchecked = self._cache.unchecked_shard(wanted) if wanted.may_be_unchecked else None
        shard = self._shard = unchecked or await self._cache.shard_for(wanted, self._tell)
        with self._state.lease(shard.key) as ticket:
            # A message here would have the manifest copied twice.
            grant = dict(
                key=shard.manifest.key, ticket=ticket, published=shard.published, is_unchecked=bool(unchecked)
            )
            await send(self._frames, pb.LeaseFrame(version=LEASE_VERSION, grant=grant), shard.descriptors)
            if unchecked:
                await self._confirm(shard, ticket)
            await first_of(self._warn_of_drain(), asyncio.wait([self._hand_off]))
        self._send(pb.LeaseFrame(released=self._hand_off.result().release and self._cache.release(shard.key)))

    async def _confirm(self, shard: Shard, ticket: str) -> None:
        self._state.unconfirmed.add(ticket)
        if is_current := await self._cache.is_current(shard):
            self._state.confirm(ticket)
        self._send(pb.LeaseFrame(is_current=is_current))

    async def _resume(self, key: pb.ShardKey) -> None:
        # This may be an earlier keeper's memory. That still occupies the GPU, so it counts.
        with self._state.lease(Key.of(key)):
            if self._cache.recall.wants(key):
                self._send(pb.LeaseFrame(recall=True))
            await self._warn_of_drain()

    async def _tell_of_tenants(self, tenant: pb.Tenant) -> None:
        self._state.set_tenant(self, tenant)
        try:
            await asyncio.sleep(self._state.began + _RETURN_SECONDS - time.monotonic())
            told = None
            async for _ in self._state.changes():
                others = [each for session, each in self._state.tenants.items() if session is not self]
                if others != told:
                    self._send(pb.LeaseFrame(others=pb.Tenants(tenants=(told := others))))
        finally:
            self._state.set_tenant(self, None)

    async def _command(self, command: Command) -> None:
        try:
            outcomes, last = await command(self._tell), pb.LeaseFrame(done=True)
        except PartlyDoneError as error:
            outcomes, last = [*error.outcomes], pb.LeaseFrame(refusal=as_failure(error))
        for outcome in outcomes:
            await send(self._frames, pb.LeaseFrame(version=LEASE_VERSION, outcome=outcome), ())
        self._send(last)

    async def _warn_of_drain(self) -> None:
        await self._state.draining.wait()
        self._send(pb.LeaseFrame(draining=True))
        await asyncio.Future()

    async def _greeting(self) -> pb.LeaseFrame:
        """With a timer, as the task of `within` would slow every attach."""
        hang_up = partial(self._frames.socket.shutdown, socket.SHUT_RDWR)
        timer = asyncio.get_running_loop().call_later(_GREETING_SECONDS, hang_up)
        try:
            frame, descriptors = await receive(self._frames)
        finally:
            timer.cancel()
        close_all(descriptors)
        return frame

    async def _until_closed(self) -> None:
        while True:
            frame, descriptors = await receive(self._frames)
            if not (frame.HasField("offer") and self._cache.recall.take(frame.offer, descriptors)):
                close_all(descriptors)
            if frame.HasField("hand_off") and not self._hand_off.done():
                self._hand_off.set_result(frame.hand_off)
            elif frame.HasField("tally"):
                self._state.add_tally(frame.tally)
            elif frame.HasField("tenant") and self in self._state.tenants:
                self._state.set_tenant(self, frame.tenant)
            elif frame.copy_found and self._shard:
                copies = self._shard.published.copies
                copies[:] = [*copies, frame.copy_found][-_MAX_COPIES:]

    def _tell(self, stage: str) -> None:
        if stage != self._told:
            self._told = stage
            self._send(pb.LeaseFrame(waiting=stage))

    def _send(self, frame: pb.LeaseFrame) -> None:
        frame.version = LEASE_VERSION
        self._frames.send(frame)
