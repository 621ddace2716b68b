"""Host memory as a device."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from weightcache.devices.base import Lane, memory_at

if TYPE_CHECKING:
    import torch

HOST_ID = "cpu"


class Host:
    """Its own lane: a fill writes straight into the segment."""

    id = HOST_ID

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]:
        return nullcontext(self)

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(memory_at(address, size))

    def read(self, address: int, size: int) -> memoryview:
        return memory_at(address, size)

    def wrap(self, address: int, size: int, release: Callable[[], None]) -> torch.Tensor:
        import torch

        memory = memory_at(address, size)
        weakref.finalize(memory, release).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)
