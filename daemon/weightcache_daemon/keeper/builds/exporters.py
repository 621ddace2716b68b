"""The builders that stay, as the owners of ipc memory."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from weightcache_daemon.keeper.builds.builder import Builder
from weightcache_daemon.keeper.shards import Shard


class Exporters:
    def __init__(self, run: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        """`run` runs a coroutine in the background, and ends the keeper if that raises."""
        self._run = run
        self._living: set[Builder] = set()

    def watch(self, shard: Shard) -> None:
        if shard.exporter:
            self._living.add(shard.exporter)
            self._run(self._outlive(shard.exporter))

    async def reap(self) -> None:
        """Wait until the memory of those that were dismissed is free."""
        await asyncio.gather(*(each.death() for each in self._living if each.dismissed))

    async def close(self) -> None:
        for exporter in self._living:
            exporter.dismiss()
        await self.reap()

    async def _outlive(self, exporter: Builder) -> None:
        """Memory is undefined once its exporter has died. Engines learn of that from the keeper's end."""
        death = await exporter.death()
        if not exporter.dismissed:
            raise death
        self._living.discard(exporter)
