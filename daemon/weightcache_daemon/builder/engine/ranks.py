"""The builder's side of its engine's ranks: takes what they publish, and gives it to the next start's."""

import json
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightcache.errors import SettingsError, WeightCacheError
from weightcache.memory import devices, transports
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_MANIFEST_FRAME, FrameSocket

Frames = FrameSocket[pb.BuilderReport]


@dataclass
class Rank:
    shard: pb.ManifestReply
    descriptors: list[int] = field(default_factory=list)
    # These two are of the start that is running.
    has_published: bool = False
    meter: Frames | None = None

    def tuning(self) -> pb.Tuning:
        if not self.meter:
            return pb.Tuning()
        self.meter.send(pb.BuilderOrder())
        return self.meter.receive()[0].tuning


class Ranks:
    def __init__(self, address: Path, blanks: Sequence[pb.Manifest], options: Mapping[str, Any]) -> None:
        self.all = [Rank(pb.ManifestReply(manifest=each)) for each in blanks]
        self._options = json.dumps(options)
        self._failure: WeightCacheError | None = None
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def expect(self) -> None:
        """Before each start."""
        for rank in self.all:
            rank.has_published, rank.meter = False, None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _accept(self) -> None:
        while True:
            frames = FrameSocket(self._listener.accept()[0], pb.BuilderReport, MAX_MANIFEST_FRAME)
            threading.Thread(target=self._attend, args=[frames], daemon=True).start()

    def _attend(self, frames: Frames) -> None:
        try:
            with suppress(OSError):
                greeting, _ = frames.receive()
                if (index := max(greeting.joining, greeting.metering)) >= len(self.all):
                    raise SettingsError(
                        f"the engine has started rank {index} here, and the cache has {len(self.all)}; "
                        "give each parallel size as a flag of its own"
                    )
                if greeting.HasField("metering"):
                    self.all[index].meter = frames
                    return
                with closing(frames):
                    self._serve(frames, self.all[index])
        except WeightCacheError as error:
            self._failure = self._failure or error

    def _serve(self, frames: Frames, rank: Rank) -> None:
        frames.send(pb.BuilderOrder(resident=rank.shard, details=self._options), rank.descriptors)
        manifest = rank.shard.manifest
        while True:
            report, descriptors = frames.receive()
            if report.HasField("failure"):
                raise WeightCacheError(report.failure.message, reason=report.failure.reason)
            if report.HasField("wanted_bytes"):
                transport = transports.create(manifest.transport, devices.find(manifest.device))
                handle = transport.allocate(report.wanted_bytes).export()
                assert isinstance(handle, bytes)
                frames.send(pb.BuilderOrder(resident=pb.ManifestReply(ipc_handles=[handle])))
            else:
                rank.shard, rank.has_published = report.published, True
                rank.descriptors += descriptors
