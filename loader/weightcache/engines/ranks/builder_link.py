"""A rank's side of a build: in one start of the engine it loads and publishes, and in the next it proves."""

from __future__ import annotations

import functools
import json
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

import torch

from weightcache.client.attachment import Attachment, map_shard
from weightcache.engines.ranks.models import record_of, store_record, tensor_name, weights_of
from weightcache.engines.ranks.publish import Publisher
from weightcache.engines.replay import recording, replaying
from weightcache.engines.replay.steps import Load
from weightcache.errors import SettingsError, WeightCacheError
from weightcache.memory import devices, transports
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache.protocol.framing import MAX_MANIFEST_FRAME, FrameSocket
from weightcache.protocol.manifest import resident_bytes
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE
from weightcache.protocol.status import as_failure
from weightcache.tuning import flashinfer


class Build:
    def __init__(self, rank: int) -> None:
        self._builder = _connect()
        self._builder.send(pb.BuilderReport(joining=rank))
        order, self._descriptors = self._builder.receive()
        self._shard, self._manifest = order.resident, order.resident.manifest
        self.is_proof = bool(self._manifest.segments)
        # The engine's own settings for reading the disk, and patterns for the tensors that it writes to.
        self.options: Mapping[str, Any] = json.loads(order.details)
        if find_spec("flashinfer") and self._manifest.device != "cpu":
            _report_tuning(rank)

    @property
    def resident_bytes(self) -> int:
        return resident_bytes(self._manifest)

    def check_device(self, device: torch.device) -> None:
        if str(device) != (wanted := devices.torch_name(self._manifest.device)):
            raise SettingsError(
                f"the engine runs rank {self._manifest.key.rank} on {device}, and the weights are to be on "
                f"{wanted}; change --device, or install another build of the engine"
            )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """The engine would bury our error in its own."""
        try:
            yield
        except WeightCacheError as error:
            self._builder.send(pb.BuilderReport(failure=as_failure(error)))
            raise

    def publish(self, role: str, made: recording.Recording, traits: Traits, sources: Sequence[Any]) -> None:
        weights = {tensor_name(role, path): tensor for path, tensor in made.weights.items()}
        patterns = self.options["writable"]
        private = {name for name in weights if any(name == at or fnmatchcase(name, at) for at in patterns)}
        handles = self._publisher.publish(weights, private | {tensor_name(role, at) for at in made.private})
        self._manifest.fingerprint.traits.update(traits.encode())
        store_record(self._manifest, role, replace(made.record, sources=list(sources)))
        descriptors = [each for each in handles if isinstance(each, int)]
        self._builder.send(pb.BuilderReport(published=self._shard), descriptors)

    def prove(self, role: str, load: Load) -> torch.nn.Module:
        record = record_of(self._manifest, role)
        assert record
        model, proven = replaying.prove(load, record, weights_of(self._attachment, role))
        store_record(self._manifest, role, proven)
        self._builder.send(pb.BuilderReport(published=self._shard))
        return model

    @functools.cached_property
    def _attachment(self) -> Attachment:
        return map_shard(self._shard, self._descriptors)

    @functools.cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self._manifest, self._allocate)

    def _allocate(self, size: int) -> transports.Allocation:
        transport = transports.create(self._manifest.transport, devices.find(self._manifest.device))
        if self._manifest.transport != "ipc":
            return transport.allocate(size)
        # Such memory ends with the process that made it, and this one is about to end.
        self._builder.send(pb.BuilderReport(wanted_bytes=size))
        self._shard.ipc_handles.append(handle := self._builder.receive()[0].resident.ipc_handles[0])
        mapping = transport.map(handle, size)

        def export() -> transports.Handle:
            mapping.close()
            return handle

        return transports.Allocation(mapping.address, export)


def _connect() -> FrameSocket[pb.BuilderOrder]:
    frames = FrameSocket(socket.socket(socket.AF_UNIX), pb.BuilderOrder, MAX_MANIFEST_FRAME)
    frames.socket.connect(os.environ[BUILDER_SOCKET_VARIABLE])
    return frames


def _report_tuning(rank: int) -> None:
    """Whenever the builder asks, on a connection of its own, as the engine's thread is busy by then."""
    watch, builder = flashinfer.watching(), _connect()
    seen = watch.__enter__()

    def answer() -> None:
        with suppress(OSError):
            builder.send(pb.BuilderReport(metering=rank))
            while builder.receive():
                builder.send(pb.BuilderReport(tuning=pb.Tuning(entries=seen.hits, profiled=seen.profiled)))
        watch.__exit__(None, None, None)

    threading.Thread(target=answer, name="weightcache-tuning", daemon=True).start()
