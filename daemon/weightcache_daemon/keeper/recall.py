"""Gets a shard's descriptors back from an engine that outlived the last keeper."""

import asyncio
from pathlib import Path

from google.protobuf.message import DecodeError

from weightcache.protocol import messages as pb
from weightcache_daemon.builder.job import Offer

_WINDOW_SECONDS = 2.0  # loaders reconnect ten times a second


class Recall:
    def __init__(self, manifest_path: Path) -> None:
        self._path = manifest_path
        self._offer: asyncio.Future[Offer] = asyncio.Future()
        try:
            self._key = pb.Manifest.FromString(manifest_path.read_bytes()).key
        except (OSError, DecodeError):
            self._offer.cancel()

    def wants(self, key: pb.ShardKey) -> bool:
        return not self._offer.done() and key == self._key

    def take(self, key: pb.ShardKey, descriptors: tuple[int, ...]) -> bool:
        """Whether it keeps the descriptors."""
        if taken := self.wants(key):
            self._offer.set_result(Offer(str(self._path), descriptors))
        return taken

    async def offer(self) -> Offer | None:
        """The first one that comes in time."""
        await asyncio.wait([self._offer], timeout=_WINDOW_SECONDS)
        self._offer.cancel()
        return None if self._offer.cancelled() else self._offer.result()
