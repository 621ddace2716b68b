"""Copies bytes that only the GPU will read, past the CPU's caches.

A read() always writes through those caches. glibc's memmove does not above a certain size, which a builder's
environment lowers. So a file that is in the page cache is mapped, and copied from there.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

from weightcache.checkpoints.checkpoint import FileReader
from weightcache.digests import Reader, Span
from weightcache.libc import libc

_LEAST_BYTES = 1 << 20  # for less, page faults cost more than is saved
_HUGE_PAGE = 2 << 20
_SAMPLES = 16
_RWF_NOWAIT = 8  # some builds of Python lack the name


class BulkReader(ExitStack):
    def __init__(self, spans: Iterable[Span]) -> None:
        super().__init__()
        self._maps: Mapping[Reader, tuple[int, int]] = {
            reader: found
            for reader in {span.reader for span in spans if span.size >= _LEAST_BYTES}
            if isinstance(reader, FileReader) and (found := self._map(reader.descriptor))
        }

    def read(self, span: Span, target: memoryview) -> None:
        """Called from many threads at once."""
        reader, offset, size = span
        address, length = self._maps.get(reader, (0, 0))
        if size < _LEAST_BYTES or offset + size > length:
            reader.read_into(target, offset)
            return
        ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(target)), address + offset, size)
        # Or the file would count as this process's memory. A fault maps the pages around it too.
        start, end = offset - offset % _HUGE_PAGE, min(offset + size + -(offset + size) % _HUGE_PAGE, length)
        libc.madvise(address + start, end - start, mmap.MADV_DONTNEED)

    def _map(self, descriptor: int) -> tuple[int, int] | None:
        size = os.fstat(descriptor).st_size
        if not _is_cached(descriptor, size):
            return None
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            return None
        self.callback(libc.munmap, address, size)
        return address, size


def _is_cached(descriptor: int, size: int) -> bool:
    """From a disk, large reads beat page faults. mincore would not tell of another user's file."""
    with suppress(OSError, NotImplementedError):
        places = (size * (2 * step + 1) // (2 * _SAMPLES) for step in range(_SAMPLES))
        return all(os.preadv(descriptor, [bytearray(1)], at, _RWF_NOWAIT) for at in places)
    return False
