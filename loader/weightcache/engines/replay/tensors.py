"""Tensors as bytes: their forms, their contents, and other tensors over the same memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from weightcache.protocol.manifest import span_bytes

# A larger tensor is taken for a weight. The values of a smaller one may steer the engine's set-up.
SMALL_BYTES = 8 << 10
_CHUNK_BYTES = 64 << 20  # a test of a whole tensor would take as much memory again


class Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Form:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(dtype, tuple(tensor.shape), tuple(tensor.stride()), tensor.device.type)

    @property
    def nbytes(self) -> int:
        return span_bytes(self.dtype, self.shape, self.strides)

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """A tensor on these bytes, with a storage of its own, so that torch sees no overlap with others."""
        own = from_dlpack(to_dlpack(memory[: self.nbytes]))
        return own.view(getattr(torch, self.dtype)).as_strided(self.shape, self.strides)


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """A subclass that only wraps other tensors is none."""
    return isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__")


def has_data(value: object) -> TypeGuard[torch.Tensor]:
    return is_tensor(value) and not value.is_meta and value.numel() > 0


def holds_numbers(dtype: torch.dtype) -> bool:
    """Whether each element is one floating-point number, and not an integer or a packed pair."""
    return dtype.is_floating_point and not str(dtype).endswith("_x2")


def is_large(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > SMALL_BYTES


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """From its first element to its last, with no copy."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), start, (Form.of(tensor).nbytes,), (1,))


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield from bytes_of(tensor).split(_CHUNK_BYTES)


def is_uniform(tensor: torch.Tensor) -> bool:
    width = tensor.element_size()
    first = bytes_of(tensor)[:width]
    return all(
        torch.equal(at[:width], first) and torch.equal(at[width:], at[:-width]) for at in chunks(tensor)
    )


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return Form.of(first) == Form.of(second) and all(map(torch.equal, chunks(first), chunks(second)))
