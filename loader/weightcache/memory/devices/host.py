"""Host memory as a device."""

from __future__ import annotations

import ctypes
import os
import re
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from weightcache.memory.devices.base import Facts, Lane, memory_at

if TYPE_CHECKING:
    import torch

HOST_ID = "cpu"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_facts() -> Facts:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return Facts(min(limits), None)


def host_room(held_bytes: int) -> int:
    """How much more a keeper may take. A container's usage need not count what the CUDA driver has pinned."""
    limits = [host_facts().capacity_bytes - held_bytes]
    if found := re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text()):
        limits.append(int(found[1]) << 10)
    return max(min(limits), 0)


class Host:
    """Its own lane: a fill writes straight into the segment."""

    id = HOST_ID

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]:
        return nullcontext(self)

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(memory_at(address, size))

    read = window

    def digester(self, total_bytes: int) -> None:
        return None

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def wait(self) -> None:
        """Its copies are done at once."""

    def wrap(self, address: int, size: int, release: Callable[[], None]) -> torch.Tensor:
        import torch

        memory = memory_at(address, size)
        weakref.finalize(memory, release).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)
