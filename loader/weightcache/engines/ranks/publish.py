"""Moves a loaded model's weights into segments, with room for only one segment more than the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from weightcache.engines.replay.tensors import Form, are_equal, bytes_of, is_large
from weightcache.memory import devices, transports
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import ALIGNMENT, SEGMENT_BYTES, Run, runs

_HOST_SEGMENT_BYTES = 1 << 30


class _Weight(NamedTuple):
    name: str
    tensor: torch.Tensor


class Publisher:
    """Adds to a manifest that names its device and transport. One manifest can hold several models."""

    def __init__(self, manifest: pb.Manifest, allocate: Callable[[int], transports.Allocation]) -> None:
        self._manifest = manifest
        self._allocate = allocate
        self._device = devices.find(manifest.device)
        self._transport = transports.create(manifest.transport, self._device)
        self._shared: list[tuple[pb.TensorView, torch.Tensor]] = []

    def publish(
        self, weights: Mapping[str, torch.Tensor], private: Collection[str]
    ) -> list[transports.Handle]:
        """Returns the new segments' handles. All but the private tensors then lie in those, read-only."""
        earlier, handles = list(self._shared), []
        spans = (
            (each.data_ptr(), Form.of(each).nbytes, _Weight(name, each)) for name, each in weights.items()
        )
        batch: list[tuple[int, Run[_Weight]]] = []
        size, limit = 0, self._room()
        for run in list(runs(spans)):
            if all(name not in private for name, _ in run.members) and self._reuse(run, earlier):
                continue
            if batch and size + run.size > limit:
                handles.append(self._move(batch, size, private))
                batch, size, limit = [], 0, self._room()
            batch.append((start := size + run.start % ALIGNMENT, run))  # kernels are chosen by alignment
            size = (end := start + run.size) + -end % ALIGNMENT
        return [*handles, self._move(batch, size, private)] if batch else handles

    def _room(self) -> int:
        if self._device.id == "cpu":
            return _HOST_SEGMENT_BYTES
        torch.cuda.empty_cache()
        return min(SEGMENT_BYTES, torch.cuda.mem_get_info()[0] // 2)

    def _reuse(self, run: Run[_Weight], earlier: Iterable[tuple[pb.TensorView, torch.Tensor]]) -> bool:
        """A draft's checkpoint often repeats its target's embeddings, and the engine then keeps one copy."""
        first = run.members[0].tensor
        if not is_large(first) or any(each is not first for _, each in run.members):
            return False
        for view, twin in earlier:
            if are_equal(first, twin):
                for name, _ in run.members:
                    self._add_view(name, first, view.segment, view.offset, writable=False)
                first.data = Form.of(twin).over(bytes_of(twin))
                return True
        return False

    def _move(
        self, batch: list[tuple[int, Run[_Weight]]], size: int, private: Collection[str]
    ) -> transports.Handle:
        allocation = self._allocate(size)
        memory = self._device.wrap(allocation.address, size, lambda: None)
        shared = []
        for start, run in batch:
            writable = any(name in private for name, _ in run.members)
            for name, tensor in run.members:
                offset = start + tensor.data_ptr() - run.start
                view = self._add_view(name, tensor, len(self._manifest.segments), offset, writable)
                shared += [] if writable else [(view, tensor)]
            copies = {(each.data_ptr(), Form.of(each).nbytes): each for _, each in run.members}
            for (address, count), tensor in copies.items():
                memory[start + address - run.start :][:count].copy_(bytes_of(tensor))
        self._device.wait()
        mapping = self._transport.map(handle := allocation.export(), size)
        memory = self._device.wrap(mapping.address, size, mapping.close)
        for view, tensor in shared:
            tensor.data = Form.of(tensor).over(memory[view.offset :])
        self._shared += shared
        self._manifest.segments.add(size=size)
        return handle

    def _add_view(
        self, name: str, tensor: torch.Tensor, segment: int, offset: int, writable: bool
    ) -> pb.TensorView:
        dtype, shape, strides, _ = Form.of(tensor)
        return self._manifest.tensors.add(
            name=name,
            dtype=dtype,
            shape=shape,
            strides=strides,
            segment=segment,
            offset=offset,
            writable=writable,
        )
