"""The keeper's side of a launcher's connection, which stands for its engine's lease."""

import asyncio
import contextlib
import os
import socket

from weightcache.errors import SettingsError, UnavailableError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, MAX_LEASE_FRAME, FrameSocket, close_all
from weightcache.protocol.status import as_failure
from weightcache_daemon.keeper.frames import other_version, receive, send
from weightcache_daemon.keeper.leases import GREETING_SECONDS
from weightcache_daemon.keeper.peers import Peer
from weightcache_daemon.keeper.shards import key_of
from weightcache_daemon.keeper.tasks import first_of
from weightcache_daemon.native.cache import NativeCache


class LaunchSession:
    def __init__(self, connection: socket.socket, cache: NativeCache) -> None:
        self._frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        self._cache = cache

    async def run(self) -> None:
        with contextlib.closing(self._frames), contextlib.suppress(OSError, asyncio.TimeoutError):
            greeting = await asyncio.wait_for(self._receive(), GREETING_SECONDS)
            try:
                self._check(greeting)
                if greeting.HasField("tally"):
                    self._cache.state.count(greeting.tally)
                else:
                    await first_of(self._attend(greeting), self._until_closed())
            except WeightCacheError as error:
                await self._send(pb.LeaseFrame(refusal=as_failure(error)))

    def _check(self, greeting: pb.LeaseFrame) -> None:
        name, uid = self._cache.engine_name, Peer.of(self._frames.socket).uid
        if greeting.version != LEASE_VERSION:
            raise other_version(greeting)
        if greeting.launching != name and greeting.WhichOneof("body") not in ("resume", "tally"):
            raise SettingsError(
                f"it runs {name}'s own daemon, which serves only `weightcache launch -- {name} ...`"
            )
        if uid != os.geteuid():
            raise UnavailableError(
                f"{name}'s daemon runs as uid {os.geteuid()} and serves no other, so run the engine as that "
                f"and not as {uid}",
                reason="Forbidden",
            )

    async def _attend(self, greeting: pb.LeaseFrame) -> None:
        cache = self._cache
        launch = await cache.launch(self._tell) if greeting.launching else None
        key = launch.key if launch else greeting.resume
        with cache.state.lease(key_of(key)), cache.room.tenant() as tenant:
            if launch:
                await self._send(pb.LeaseFrame(launch=launch))
            async for _ in cache.state.changes():
                if cache.generation != key.generation:
                    break
            await self._send(pb.LeaseFrame(superseded=True))
            await tenant.must_stop.wait()
            await self._send(pb.LeaseFrame(make_room=True))
            await asyncio.Future()

    async def _until_closed(self) -> None:
        while True:
            if (frame := await self._receive()).HasField("tally"):
                self._cache.state.count(frame.tally)

    async def _receive(self) -> pb.LeaseFrame:
        frame, descriptors = await receive(self._frames)
        close_all(descriptors)
        return frame

    async def _send(self, frame: pb.LeaseFrame) -> None:
        frame.version = LEASE_VERSION
        await send(self._frames, frame, ())

    def _tell(self, stage: str) -> None:
        self._frames.send(pb.LeaseFrame(version=LEASE_VERSION, waiting=stage))
