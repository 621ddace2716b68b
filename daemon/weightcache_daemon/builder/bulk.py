"""The fastest ways to read large stretches of files whose bytes only the GPU will look at."""

import ctypes
import mmap
import os
import random
import resource
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

from weightcache.checkpoint.checkpoint import FileReader
from weightcache.memory.digests import CHUNK_BYTES, Reader, Span
from weightcache.memory.libc import libc

DIRECT_VARIABLE = "WEIGHTCACHE_DIRECT_READS"
_LEAST_BYTES = 1 << 20  # for less, a plain read is as fast
_HUGE_PAGE = 2 << 20
_SECTOR = 4096
_SAMPLES = 16
_RWF_NOWAIT, _MADV_HUGEPAGE = 8, 14  # some builds of Python lack the names

# Fills its target from an offset on. False leaves that to a plain read, which explains any error.
Way = Callable[[memoryview, int], bool]


class BulkReader(ExitStack):
    def __init__(self, spans: Iterable[Span]) -> None:
        super().__init__()
        self._own = threading.local()
        self._ways: dict[Reader, Way] = {}
        for reader in {span.reader for span in spans if span.size >= _LEAST_BYTES}:
            with suppress(OSError, NotImplementedError):  # not every file system has these ways
                if isinstance(reader, FileReader) and (way := self._choose(reader.descriptor)):
                    self._ways[reader] = way

    def read(self, span: Span, target: memoryview) -> None:
        """Called from many threads at once."""
        way = self._ways.get(span.reader) if span.size >= _LEAST_BYTES else None
        if not (way and way(target, span.offset)):
            span.reader.read_into(target, span.offset)

    def _choose(self, descriptor: int) -> Way | None:
        size = os.fstat(descriptor).st_size
        # At random, as a look brings its place into the cache.
        cached = sum(_is_cached(descriptor, int(random.random() * size)) for _ in range(_SAMPLES))
        if cached == _SAMPLES:
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if address != -1:
                self.callback(libc.munmap, address, size)
                return partial(_from_mapping, address, size)
        elif cached <= _SAMPLES // 4 and os.environ.get(DIRECT_VARIABLE) != "off":
            direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
            self.callback(os.close, direct)
            return partial(self._from_disk, direct)
        return None

    def _from_disk(self, direct: int, target: memoryview, offset: int) -> bool:
        """Past the page cache, which takes whole sectors into aligned memory."""
        if len(target) > CHUNK_BYTES:
            starts = range(0, len(target), CHUNK_BYTES)
            return all(self._from_disk(direct, target[at : at + CHUNK_BYTES], offset + at) for at in starts)
        if not hasattr(self._own, "buffer"):
            self._own.buffer = mmap.mmap(-1, CHUNK_BYTES + _HUGE_PAGE, mmap.MAP_PRIVATE)
            with suppress(OSError):
                self._own.buffer.madvise(_MADV_HUGEPAGE)  # so that the disk gets few, large requests
        lead = offset % _SECTOR
        end = lead + len(target)
        sectors = memoryview(self._own.buffer)[: end + -end % _SECTOR]
        with suppress(OSError):
            if os.preadv(direct, [sectors], offset - lead) >= end:
                ctypes.memmove(_address(target), _address(sectors) + lead, len(target))
                return True
        return False


def _from_mapping(address: int, size: int, target: memoryview, offset: int) -> bool:
    """A read() writes through the CPU's caches. With a builder's `tunables`, memmove goes past them."""
    end = offset + len(target)
    if end > size:
        return False
    ctypes.memmove(_address(target), address + offset, len(target))
    # Or the file would count as this process's memory. A fault maps the pages around it too.
    start, end = offset - offset % _HUGE_PAGE, min(end + -end % _HUGE_PAGE, size)
    libc.madvise(address + start, end - start, mmap.MADV_DONTNEED)
    return True


def _is_cached(descriptor: int, offset: int) -> bool:
    """mincore would not tell of another user's file. A disk can answer before this read would wait."""
    blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    try:
        os.preadv(descriptor, [bytearray(1)], offset, _RWF_NOWAIT)
    except BlockingIOError:
        return False
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == blocks


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
