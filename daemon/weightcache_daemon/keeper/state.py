"""Everything that a keeper knows, and the status that follows from it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import resident_bytes
from weightcache.protocol.status import ConditionType, Stage


class Key(NamedTuple):
    generation: str
    component: str
    rank: int


def key_of(key: pb.ShardKey) -> Key:
    return Key(key.generation, key.component, key.rank)


@dataclass(frozen=True)
class Shard:
    published: pb.ManifestReply
    descriptors: tuple[int, ...]

    @property
    def needs_exporter(self) -> bool:
        return not self.descriptors


class State:
    """Belongs to the event loop's thread."""

    def __init__(self) -> None:
        # The one that new leases get.
        self.generation = ""
        self.stage: str = Stage.STARTING
        self.failure: pb.Failure | None = None
        self.shards: dict[Key, Shard] = {}
        self._leases: Counter[Key] = Counter()
        self._config: pb.RunningConfig | None = None
        self._progress: pb.Progress | None = None
        self._stage_times: list[pb.StageTime] = []
        self._stage_start = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.stage == Stage.READY

    @property
    def leases(self) -> int:
        return self._leases.total()

    def enter(self, stage: str) -> None:
        now = time.monotonic()
        self._stage_times.append(pb.StageTime(stage=self.stage, seconds=now - self._stage_start))
        self.stage, self._stage_start = stage, now
        self._notify()

    def fail(self, failure: pb.Failure) -> None:
        self.failure = failure
        self.enter(Stage.FAILED)

    def configure(self, config: pb.RunningConfig) -> None:
        self._config = config
        self._notify()

    def advance(self, progress: pb.Progress) -> None:
        self._progress = progress
        self._notify()

    def add(self, shard: Shard) -> None:
        key = key_of(shard.published.manifest.key)
        self.shards[key], self.generation = shard, key.generation
        self._notify()

    @contextmanager
    def lease(self, key: Key) -> Iterator[None]:
        self._leases[key] += 1
        self._notify()
        try:
            yield
        finally:
            self._leases -= Counter([key])
            self._notify()

    async def changes(self) -> AsyncIterator[None]:
        """Yields at once and after each change. A slow reader skips to the latest."""
        while True:
            changed = self._changed
            yield
            await changed.wait()

    def status(self) -> pb.Status:
        manifests = [shard.published.manifest for shard in self.shards.values()]
        return pb.Status(
            ready=self.ready,
            stage=self.stage,
            config=self._config,
            conditions=self._conditions(),
            stage_times=self._stage_times,
            progress=self._progress,
            shards=[
                pb.ShardStatus(
                    key=each.key,
                    resident_bytes=resident_bytes(each),
                    tensors=len(each.tensors),
                    segments=len(each.segments),
                )
                for each in manifests
            ],
            leases=self.leases,
        )

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _conditions(self) -> list[pb.Condition]:
        pending = False, self.stage, f"the keeper is in stage {self.stage}"
        loaded = released = ready = pending
        if self.failure:
            loaded = released = ready = False, self.failure.reason, self.failure.message
        elif self.shards:
            loaded = True, "Loaded", "the weights are resident"
            if any(shard.needs_exporter for shard in self.shards.values()):
                released = True, "ExporterIdle", "the builder ran no kernel, and stays with its CUDA context"
            else:
                released = True, "BuilderExited", "the builder has exited, which freed all but the weights"
            if self.ready:
                ready = True, "Ready", "engines can attach"
        states = {
            ConditionType.WEIGHTS_LOADED: loaded,
            ConditionType.AUTOTUNED: (False, "NotSupported", "this version does not tune kernels"),
            ConditionType.WORKSPACE_RELEASED: released,
            ConditionType.READY: ready,
        }
        return [
            pb.Condition(type=kind, status=status, reason=reason, message=message)
            for kind, (status, reason, message) in states.items()
        ]
