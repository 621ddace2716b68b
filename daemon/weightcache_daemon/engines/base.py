"""What an engine hands to the builder: runs of bytes, and the tensors that view them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol


class Reader(Protocol):
    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill `target` from `offset` on. Called from many threads at once."""


@dataclass(frozen=True)
class View:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In bytes from the start of the extent.
    offset: int = 0


@dataclass(frozen=True)
class Extent:
    """Bytes that stay together. Tied tensors are several views of one extent."""

    reader: Reader
    offset: int
    size: int
    views: tuple[View, ...]


@dataclass(frozen=True)
class Weights:
    extents: tuple[Extent, ...]
    dtype: str = ""
    engine_data: Mapping[str, str] = field(default_factory=dict)
