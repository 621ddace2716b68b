"""Host memory as a device."""

from contextlib import AbstractContextManager, nullcontext

from weightcache.devices.base import Lane, memory_at

HOST_ID = "cpu"


class Host:
    """Its own lane: a fill writes straight into the segment."""

    id = HOST_ID

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]:
        return nullcontext(self)

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(memory_at(address, size))
