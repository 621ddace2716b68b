"""Gets shards' descriptors back from engines that outlived the last keeper."""

import asyncio
from collections.abc import Iterable

from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.tasks import within
from weightcache_daemon.keeper.folder import saved_manifest
from weightcache_daemon.keeper.shards import Key, Shard
from weightcache_daemon.settings import Settings

_WINDOW_SECONDS = 2.0  # loaders reconnect ten times a second


class Recall:
    def __init__(self, folder: SocketDir, components: Iterable[Settings]) -> None:
        saved = (
            saved_manifest(folder, each.component, rank) for each in components for rank in range(each.ranks)
        )
        self._wanted: dict[Key, pb.Manifest] = {Key.of(each.key): each for each in saved if each}
        self._offered: list[Shard] = []
        self._complete = asyncio.Event()

    def wants(self, key: pb.ShardKey) -> bool:
        return Key.of(key) in self._wanted

    def take(self, key: pb.ShardKey, descriptors: tuple[int, ...]) -> bool:
        """Whether it keeps the descriptors."""
        if not (descriptors and self.wants(key)):
            return False
        self._offered.append(Shard(pb.ManifestReply(manifest=self._wanted.pop(Key.of(key))), descriptors))
        if not self._wanted:
            self._complete.set()
        return True

    async def wait(self) -> None:
        try:
            if self._wanted:
                await within(self._complete.wait(), _WINDOW_SECONDS)
        except asyncio.TimeoutError:
            self._wanted.clear()

    def hand_over(self, component: str) -> list[Shard]:
        """Those that came in time, by rank and unchecked."""
        shards = [shard for shard in self._offered if shard.key.component == component]
        self._offered = [shard for shard in self._offered if shard not in shards]
        return sorted(shards, key=lambda shard: shard.key.rank)

    def close(self) -> None:
        while self._offered:
            self._offered.pop().free()
