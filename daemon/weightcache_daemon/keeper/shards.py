"""What a keeper holds."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

from weightcache.memory.devices.host import HOST_ID
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import close_all
from weightcache.protocol.manifest import resident_bytes
from weightcache_daemon.keeper.builds.builder import Builder


class Key(NamedTuple):
    generation: str
    component: str
    rank: int

    @classmethod
    def of(cls, key: pb.ShardKey) -> "Key":
        return cls(key.generation, key.component, key.rank)


@dataclass(frozen=True, eq=False)
class Shard:
    published: pb.ManifestReply
    descriptors: tuple[int, ...]
    # The owner of memory that has no descriptors.
    exporter: Builder | None = None
    # While it is parked, the transport of the host memory that `descriptors` then hold.
    parked_in: str | None = None

    def __post_init__(self) -> None:
        if self.exporter:
            self.exporter.exported.add(self.key)

    @property
    def manifest(self) -> pb.Manifest:
        return self.published.manifest

    @property
    def key(self) -> Key:
        return Key.of(self.manifest.key)

    @property
    def size(self) -> int:
        return resident_bytes(self.manifest)

    @property
    def is_on_gpu(self) -> bool:
        return self.manifest.device != HOST_ID and not self.parked_in

    def free(self) -> None:
        if self.parked_in:  # unpinning takes long, and nothing need wait for it
            threading.Thread(target=close_all, args=[self.descriptors]).start()
        else:
            close_all(self.descriptors)
        if self.exporter:
            self.exporter.exported.discard(self.key)
            if not self.exporter.exported:
                self.exporter.dismiss()
