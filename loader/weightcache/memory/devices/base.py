"""What the loader and the builder need from a device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Facts:
    capacity_bytes: int
    # Such as "sm_90". None for host memory.
    architecture: str | None


class Place(NamedTuple):
    address: int
    size: int


class Digester(Protocol):
    """A device's own way to digest its memory."""

    def takes(self, place: Place) -> bool: ...

    def digest(self, places: Sequence[Place]) -> list[bytes]:
        """XXH3-128 of each. There is at least one, and it takes them all."""


class Lane(Protocol):
    """One thread's way to a device's memory."""

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        """Host memory to fill, whose bytes are at `address` by the time that the lane closes."""

    def read(self, address: int, size: int) -> memoryview:
        """The bytes at `address`, valid until the lane's next use."""


class Device(Protocol):
    @property
    def id(self) -> str:
        """`cpu`, or a GPU's UUID: CUDA and NVML number GPUs differently."""

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]:
        """A lane for the calling thread."""

    def digester(self, total_bytes: int) -> Digester | None:
        """None where the host would digest that much sooner."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Start a copy. Either end may be host memory."""

    def wait(self) -> None:
        """For those copies."""

    def wrap(self, address: int, size: int, release: Callable[[], None]) -> torch.Tensor:
        """Mapped memory as a byte tensor. `release` is called when its last view has gone."""


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
