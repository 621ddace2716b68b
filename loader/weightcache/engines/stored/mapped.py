"""A checkpoint as torch tensors on its mapped files, which take no memory until they are changed."""

import contextlib
import mmap
import re
from dataclasses import replace
from pathlib import Path

import torch

from weightcache.checkpoint.checkpoint import Checkpoint
from weightcache.checkpoint.header import StoredTensor
from weightcache.engines.stored.job import Extent
from weightcache.memory.digests import Span

_MAP_NORESERVE = 0x4000  # or a file larger than the host's memory is refused
_CLEAN = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) .*\n(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB", re.M
)


class MappedCheckpoint:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._readers = checkpoint.readers
        self._maps = {
            path: mmap.mmap(reader.descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            for path, reader in checkpoint.readers.items()
            if checkpoint.tensors
        }
        self.tensors = {stored.name: self._tensor(stored) for stored in checkpoint.tensors}

    def from_files(self, extents: tuple[Extent, ...]) -> tuple[Extent, ...]:
        """Point extents that loading has left alone at their files, so one read serves fill and digest."""
        untouched = self._untouched()

        def moved(extent: Extent) -> Extent:
            _, address, size = extent.span
            for path, start in untouched.items():
                if start <= address and address + size <= start + len(self._maps[path]):
                    return replace(extent, span=Span(self._readers[path], address - start, size))
            return extent

        return tuple(map(moved, extents))

    def _tensor(self, stored: StoredTensor) -> torch.Tensor:
        dtype = getattr(torch, stored.dtype)
        if not stored.size:
            return torch.empty(stored.shape, dtype=dtype)
        count = stored.size // dtype.itemsize
        flat = torch.frombuffer(self._maps[stored.path], dtype=dtype, count=count, offset=stored.offset)
        return flat.view(stored.shape).detach()

    def _untouched(self) -> dict[Path, int]:
        """The addresses of files of which the kernel has copied no page: torch does not see every write."""
        ends = {}
        with contextlib.suppress(OSError):
            found = _CLEAN.findall(Path("/proc/self/smaps").read_bytes())
            ends = {int(start, 16): int(end, 16) for start, end in found}
        starts = {
            path: torch.frombuffer(each, dtype=torch.uint8).data_ptr() for path, each in self._maps.items()
        }
        return {path: at for path, at in starts.items() if ends.get(at, 0) >= at + len(self._maps[path])}
