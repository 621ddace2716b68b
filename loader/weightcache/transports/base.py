"""The interface that the three transports share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

# A descriptor, which owns the memory, or a CUDA IPC handle, which only names its exporter's.
Handle = int | bytes


@dataclass(frozen=True)
class Allocation:
    address: int
    # Ends the writing. `address` must not be used afterwards.
    export: Callable[[], Handle]


class Transport(Protocol):
    def allocate(self, size: int) -> Allocation:
        """Writable memory for one segment. It is freed once this process and every holder are gone."""

    def map(self, handle: Handle, size: int, keep: object) -> torch.Tensor:
        """The segment as a byte tensor. The mapping and `keep` last as long as any view of it."""
