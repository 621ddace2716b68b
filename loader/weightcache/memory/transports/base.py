"""The interface that the three transports share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

# A descriptor, which owns the memory, or a CUDA IPC handle, which only names its exporter's.
Handle = int | bytes


@dataclass(frozen=True)
class Allocation:
    address: int
    # Ends the writing. `address` must not be used afterwards.
    export: Callable[[], Handle]


@dataclass(frozen=True)
class Mapping:
    address: int
    close: Callable[[], None]


class Transport(Protocol):
    def allocate(self, size: int) -> Allocation:
        """Writable memory for one segment. It is freed once this process and every holder are gone."""

    def map(self, handle: Handle, size: int) -> Mapping:
        """Another process's segment, read-only where the transport can enforce that."""
