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

    def takes(self, run: Place) -> bool: ...

    def prepare(self) -> None:
        """Does ahead what a first digest would have to wait for."""

    def digest(self, runs: Sequence[Place]) -> list[bytes]:
        """There is at least one, and it takes them all."""


class Lane(Protocol):
    """A way to a device's memory, for any threads in which the device is current."""

    def window(self, address: int, size: int) -> AbstractContextManager[memoryview]:
        """Host memory to fill, whose bytes are at `address` once the device has been waited for."""

    def read(self, address: int, size: int) -> AbstractContextManager[memoryview]: ...


class Device(Protocol):
    @property
    def id(self) -> str:
        """`cpu`, or a GPU's UUID: CUDA and NVML number GPUs differently."""

    def current(self) -> AbstractContextManager[None]:
        """For the calling thread."""

    def lane(self, window_bytes: int) -> AbstractContextManager[Lane]: ...

    def digester(self, total_bytes: int) -> Digester | None:
        """None where the host would digest that much sooner."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Start a copy. Either end may be host memory."""

    def wait(self) -> None:
        """For those copies, and those of lanes."""

    def wrap(self, address: int, size: int, release: Callable[[], None]) -> torch.Tensor:
        """Mapped memory as a byte tensor. `release` is called when its last view has gone."""


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
