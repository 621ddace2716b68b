"""Pinned host buffers, through which threads copy to and from a GPU."""

import ctypes
import mmap
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from weightcache.errors import DeviceError
from weightcache.memory.devices.base import memory_at
from weightcache.memory.devices.gpu import call, driver

_ON_THEIR_WAY = 4  # buffers, beside the one that each thread fills
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14  # some builds of Python lack the name


class _Buffer(NamedTuple):
    address: int
    view: memoryview
    # With a stream of its own it needs no event. Every driver call hands the GIL over, which limits a fill.
    stream: Any


class PinnedLane:
    def __init__(self, window_bytes: int, cleanup: ExitStack) -> None:
        self._size, self._cleanup = window_bytes + -window_bytes % mmap.PAGESIZE, cleanup
        self._sent: deque[_Buffer] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def window(self, address: int, size: int) -> Iterator[memoryview]:
        buffer = self._take()
        yield buffer.view[:size]
        call(driver.cuMemcpyHtoDAsync, address, buffer.address, size, buffer.stream)
        self._sent.append(buffer)

    @contextmanager
    def read(self, address: int, size: int) -> Iterator[memoryview]:
        buffer = self._take()
        call(driver.cuMemcpyDtoHAsync, buffer.address, address, size, buffer.stream)
        call(driver.cuStreamSynchronize, buffer.stream)
        yield buffer.view[:size]
        self._sent.append(buffer)

    def _take(self) -> _Buffer:
        with self._lock:
            oldest = self._sent.popleft() if len(self._sent) > _ON_THEIR_WAY else None
        if oldest:
            call(driver.cuStreamSynchronize, oldest.stream)
            return oldest
        address = _pin(self._size, self._cleanup)
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._cleanup.callback(call, driver.cuStreamDestroy, stream)
        self._cleanup.callback(call, driver.cuStreamSynchronize, stream)
        return _Buffer(address, memory_at(address, self._size), stream)


def _pin(size: int, cleanup: ExitStack) -> int:
    """Huge pages are pinned several times faster than the driver's own small ones."""
    memory = cleanup.enter_context(mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE))
    with suppress(OSError):
        memory.madvise(_MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    address += -address % _HUGE_PAGE
    ctypes.memset(address, 0, size)  # here, since threads take turns in the driver
    try:
        call(driver.cuMemHostRegister, address, size, 0)
        cleanup.callback(call, driver.cuMemHostUnregister, address)
    except DeviceError:  # not every platform can
        address = int(call(driver.cuMemHostAlloc, size, 0))
        cleanup.callback(call, driver.cuMemFreeHost, address)
    return address
