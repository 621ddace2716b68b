"""Finds the parts of a model that its checkpoint has left without values, in tensors of any type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from weightcache.engines.replay.tensors import bytes_of, chunks, holds_numbers, is_uniform

# Any one integer could be a packed weight. These eight bytes turn up by chance once in 2^64.
_MARK = 0x5B1A_7E93_C4D2_60F7
_MARK_BYTES = 8


@contextmanager
def marking() -> Iterator[None]:
    """Has torch fill new memory with NaN, or with the largest integer."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether nothing has written to a tensor that was made under `marking`."""
    fresh = torch.empty(1, dtype=tensor.dtype, device=tensor.device)
    is_marked = tensor.dtype != torch.bool and torch.equal(bytes_of(tensor)[: fresh.nbytes], bytes_of(fresh))
    return is_marked and is_uniform(tensor)


def mark_integers(tensor: torch.Tensor) -> None:
    if not holds_numbers(tensor.dtype) and is_unwritten(tensor):
        for words in _words(tensor):
            words.fill_(_MARK)


def has_blanks(tensor: torch.Tensor) -> bool:
    return any(bool(flags.any()) for flags in _flags(tensor))


def is_blank(tensor: torch.Tensor) -> bool:
    return all(bool(flags.all()) for flags in _flags(tensor))


def _flags(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if holds_numbers(tensor.dtype):
        return (chunk.view(tensor.dtype).isnan() for chunk in chunks(tensor))
    return (words == _MARK for words in _words(tensor))


def _words(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for chunk in chunks(tensor):
        aligned = chunk[-chunk.storage_offset() % _MARK_BYTES :]
        if whole := len(aligned) - len(aligned) % _MARK_BYTES:
            yield aligned[:whole].view(torch.int64)
