"""The checkpoint's tensors as they are stored. Needs no torch."""

import math
import os
import weakref
from pathlib import Path

from weightcache_daemon.engines.base import Extent, View, Weights
from weightcache_daemon.errors import InvalidModelError
from weightcache_daemon.sources.checkpoint import Checkpoint

VERSION = ""  # the tensors depend on no library


class FileReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            count = os.preadv(self._descriptor, [target], offset)
            if not count:
                raise InvalidModelError(f"{self._path} got shorter while it was read; try again")
            target, offset = target[count:], offset + count


def load(checkpoint: Checkpoint) -> Weights:
    readers = {path: FileReader(path) for path in {tensor.path for tensor in checkpoint.tensors}}
    extents = []
    for tensor in checkpoint.tensors:
        sizes = [max(size, 1) for size in tensor.shape]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        view = View(tensor.name, tensor.dtype, tensor.shape, strides)
        extents.append(Extent(readers[tensor.path], tensor.offset, tensor.size, (view,)))
    return Weights(tuple(extents))
