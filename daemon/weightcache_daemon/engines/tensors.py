"""Describes torch tensors in host memory as extents, keeping ties, views and strides."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from weightcache.adapters.slots import dtype_name
from weightcache.protocol.manifest import span_bytes
from weightcache_daemon.engines.base import Extent, View


@dataclass(frozen=True)
class MemoryReader:
    """Reads by address, from tensors that it keeps alive."""

    tensors: Sequence[torch.Tensor]

    def read_into(self, target: memoryview, offset: int) -> None:
        ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(target)), offset, len(target))


def extents_of(tensors: Mapping[str, torch.Tensor]) -> tuple[Extent, ...]:
    """Tensors whose bytes overlap share an extent. Their storage is no guide: it can be a whole file."""
    groups: list[list[str]] = []
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() >= end:
            groups.append([])
        groups[-1].append(name)
        end = max(end, _end(tensor))
    # Addresses differ from run to run; the layout and its digests must not.
    order = {name: place for place, name in enumerate(tensors)}
    groups.sort(key=lambda names: min(map(order.__getitem__, names)))
    return tuple(_extent({name: tensors[name] for name in names}) for names in groups)


def _end(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + span_bytes(dtype_name(tensor.dtype), tensor.shape, tensor.stride())


def _extent(tensors: Mapping[str, torch.Tensor]) -> Extent:
    start = min(tensor.data_ptr() for tensor in tensors.values())
    views = tuple(
        View(name, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.data_ptr() - start)
        for name, tensor in tensors.items()
    )
    return Extent(
        MemoryReader(list(tensors.values())), start, max(map(_end, tensors.values())) - start, views
    )
