"""The keeper's side of leases: hands out descriptors, and counts the connections that hold them."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from weightcache.errors import CacheMissError, ProtocolError, UnavailableError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, MAX_LEASE_FRAME, FrameSocket, close_all
from weightcache.protocol.status import Stage
from weightcache_daemon.keeper.frames import receive
from weightcache_daemon.keeper.recall import Recall
from weightcache_daemon.keeper.state import Key, State, key_of
from weightcache_daemon.keeper.tasks import cancel, first_of

log = logging.getLogger(__name__)

_GREETING_SECONDS = 10.0


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(os.fspath(path))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


async def serve_leases(listener: socket.socket, state: State, recall: Recall) -> None:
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
            session = asyncio.create_task(_Session(connection, state, recall).run())
            sessions.add(session)
            session.add_done_callback(sessions.discard)
    finally:
        await cancel(*sessions)


class _Session:
    def __init__(self, connection: socket.socket, state: State, recall: Recall) -> None:
        self._frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        self._state = state
        self._recall = recall

    async def run(self) -> None:
        # A peer that is silent, gone or too slow to take a frame loses its connection, and no more.
        with contextlib.closing(self._frames), contextlib.suppress(OSError, asyncio.TimeoutError):
            greeting = await asyncio.wait_for(self._next_frame(), _GREETING_SECONDS)
            try:
                await first_of(self._answer(greeting), self._until_closed())
            except WeightCacheError as error:
                self._send(pb.LeaseFrame(refusal=pb.Failure(reason=error.reason, message=str(error))))

    async def _answer(self, greeting: pb.LeaseFrame) -> None:
        if greeting.version != LEASE_VERSION or greeting.WhichOneof("body") not in ("acquire", "resume"):
            raise ProtocolError(
                f"the loader speaks lease version {greeting.version} and the keeper {LEASE_VERSION}; "
                "use one release of weightcache for both"
            )
        if greeting.HasField("acquire"):
            key = await self._grant(greeting.acquire)
        else:
            # This may be an earlier keeper's memory. That still occupies the GPU, so it counts.
            key = key_of(greeting.resume)
            if self._recall.wants(greeting.resume):
                self._send(pb.LeaseFrame(recall=True))
        with self._state.lease(key):
            async for _ in self._state.changes():
                if self._state.stage == Stage.DRAINING:
                    break
            self._send(pb.LeaseFrame(draining=True))
            await asyncio.Future()

    async def _grant(self, wanted: pb.ShardKey) -> Key:
        await self._until_ready()
        key = Key(self._state.generation, wanted.component, wanted.rank)
        if key not in self._state.shards:
            held = ", ".join(f"{each.component!r} rank {each.rank}" for each in self._state.shards)
            raise CacheMissError(f"it has no component {key.component!r} rank {key.rank}, only {held}")
        shard = self._state.shards[key]
        self._send(pb.LeaseFrame(grant=shard.published.manifest.key), shard.descriptors)
        return key

    async def _until_ready(self) -> None:
        state, told = self._state, None
        async for _ in state.changes():
            if state.ready:
                return
            if state.failure:
                raise UnavailableError(state.failure.message, reason=state.failure.reason)
            if state.stage == Stage.DRAINING:
                raise UnavailableError("it is shutting down; attach to its successor", reason=Stage.DRAINING)
            if state.stage != told:
                told = state.stage
                self._send(pb.LeaseFrame(waiting=told))

    async def _until_closed(self) -> None:
        while True:
            await self._next_frame()

    async def _next_frame(self) -> pb.LeaseFrame:
        frame, descriptors = await receive(self._frames)
        if not (frame.HasField("offer") and self._recall.take(frame.offer, descriptors)):
            close_all(descriptors)
        return frame

    def _send(self, frame: pb.LeaseFrame, descriptors: Sequence[int] = ()) -> None:
        frame.version = LEASE_VERSION
        self._frames.send(frame, descriptors)
