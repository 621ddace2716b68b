"""Engines of a daemon that has gone still hold its weights, so the next copy may not fit beside them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage, format_bytes
from weightcache_daemon.keeper.state import State
from weightcache_daemon.native import workers

log = logging.getLogger(__name__)

_WORKING_BYTES = 2 << 30  # a CUDA context, and a warm-up's activations


@dataclass(eq=False)
class Tenant:
    must_stop: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    def __init__(self, state: State) -> None:
        self._state = state
        # The running engines, in the order that they came.
        self._tenants: list[Tenant] = []

    @contextmanager
    def tenant(self) -> Iterator[Tenant]:
        self._tenants.append(tenant := Tenant())
        try:
            yield tenant
        finally:
            self._tenants.remove(tenant)
            tenant.gone.set()

    async def make(self, launch: pb.Launch, share: int) -> None:
        """Stop one engine after another, until each GPU has room for its share of the weights."""
        while self._tenants:
            free = await workers.free_bytes(launch.gpus)
            if not free or min(free.values()) >= share + _WORKING_BYTES:
                return
            await self.stop_one(f"a GPU has only {format_bytes(min(free.values()))} free")

    async def stop_one(self, why: str) -> bool:
        """Whether there was one to stop."""
        if not self._tenants:
            return False
        log.info("Stopping an engine to make room for the daemon: %s", why)
        self._state.enter(Stage.MAKING_ROOM)
        oldest = self._tenants[0]
        oldest.must_stop.set()
        await oldest.gone.wait()
        return True
