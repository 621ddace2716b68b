"""Describes torch tensors in host memory as extents, keeping ties, views and strides."""

import ctypes
from collections.abc import Iterable, Sequence

import torch

from weightcache.client.publication import Publication
from weightcache.engines.stored.job import Extent, View, matching
from weightcache.memory.digests import Span
from weightcache.memory.slots import dtype_name
from weightcache.protocol.manifest import Run, runs, span_bytes


class MemoryReader:
    """Reads by address, from tensors that it keeps alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors

    def read_into(self, target: memoryview, offset: int) -> None:
        ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(target)), offset, len(target))


def extents_of(publication: Publication, writable: Iterable[str] = ()) -> tuple[Extent, ...]:
    """Tensors whose bytes overlap share an extent. Their storage is no guide: it can be a whole file."""
    tensors = publication.tensors
    declared = matching([*publication.writable, *writable], tensors)
    # Addresses differ from run to run; the layout and its digests must not.
    order = {name: place for place, name in enumerate(tensors)}

    def extent(run: Run[str]) -> Extent:
        names = sorted(run.members, key=order.__getitem__)
        views = tuple(_view(name, tensors[name], run.start) for name in names)
        widest = max(views, key=lambda view: tensors[view.name].itemsize)
        return Extent(
            Span(MemoryReader([tensors[name] for name in names]), run.start, run.size),
            views,
            # Working state that is only a view of a weight must not turn that weight into a copy.
            writable=not declared.isdisjoint(names) or publication.working.issuperset(names),
            lead=-widest.offset % tensors[widest.name].itemsize,
        )

    found = runs((tensor.data_ptr(), _size(tensor), name) for name, tensor in tensors.items())
    return tuple(sorted(map(extent, found), key=lambda each: order[each.views[0].name]))


def _size(tensor: torch.Tensor) -> int:
    return span_bytes(dtype_name(tensor.dtype), tensor.shape, tensor.stride())


def _view(name: str, tensor: torch.Tensor, start: int) -> View:
    return View(
        name, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.data_ptr() - start
    )
