"""What a fill needs from a device."""

import ctypes
from contextlib import AbstractContextManager
from typing import Protocol


class Lane(Protocol):
    """One thread's way of writing to a device."""

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        """Host memory to fill, whose bytes are at `address` by the time that the lane closes."""


class Device(Protocol):
    @property
    def id(self) -> str:
        """`cpu`, or a GPU's UUID: CUDA and NVML number GPUs differently."""

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]:
        """A lane for the calling thread."""


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
