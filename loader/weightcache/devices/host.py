"""Host memory as a device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from weightcache.devices.base import Lane, memory_at

HOST_ID = "cpu"


class Host:
    """Its own lane: a fill writes straight into the segment."""

    id = HOST_ID

    def lanes(self, count: int, window_bytes: int) -> AbstractContextManager[Sequence[Lane]]:
        return nullcontext([self] * count)

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(memory_at(address, size))
