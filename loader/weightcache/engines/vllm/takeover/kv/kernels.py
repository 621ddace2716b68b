"""Checksums and clears blocks of the KV cache. A block has pieces in each of the cache's segments."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

_WORD_BYTES, _PIECE_BYTES, _LANES = 8, 64 << 10, 2048


class Blocks:
    def __init__(self, cache: Any) -> None:
        memory = cache.buffer.full_view()
        pieces = [
            (offset + start, stride, min(_PIECE_BYTES, stride - start))
            for offset, stride in zip(cache.segment_offsets, cache.segment_strides, strict=True)
            for start in range(0, stride, _PIECE_BYTES)
        ]
        self._words = memory.view(torch.int64)
        self._pieces = torch.tensor(pieces, device=memory.device) // _WORD_BYTES

    @staticmethod
    def fit(cache: Any) -> bool:
        return not any(
            each % _WORD_BYTES for each in (cache.size, *cache.segment_offsets, *cache.segment_strides)
        )

    def checksums(self, ids: torch.Tensor) -> torch.Tensor:
        sums = ids.new_empty(len(ids), len(self._pieces))
        _checksum[sums.shape](self._words, self._pieces, ids, sums, _LANES)
        return sums.sum(1)

    def clear(self, ids: torch.Tensor) -> None:
        _clear[len(ids), len(self._pieces)](self._words, self._pieces, ids, _LANES)


@triton.jit  # type: ignore[untyped-decorator]
def _checksum(
    words: tl.tensor, pieces: tl.tensor, ids: tl.tensor, sums: tl.tensor, lanes: tl.constexpr
) -> None:
    piece = pieces + 3 * tl.program_id(1)
    start, size = tl.load(piece) + tl.load(ids + tl.program_id(0)) * tl.load(piece + 1), tl.load(piece + 2)
    total = tl.zeros([lanes], tl.uint64)
    for first in range(0, size, lanes):
        places = first + tl.arange(0, lanes)
        read = tl.load(words + start + places, mask=places < size, other=0).to(tl.uint64)
        # Each step can be undone, so a change of one word always shows. The address tells words apart.
        mixed = (read ^ (read >> 32)) * 0x5851F42D4C957F2D + (start + places).to(tl.uint64)
        mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
        total += mixed ^ (mixed >> 32)
    tl.store(sums + tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.sum(total))


@triton.jit  # type: ignore[untyped-decorator]
def _clear(words: tl.tensor, pieces: tl.tensor, ids: tl.tensor, lanes: tl.constexpr) -> None:
    piece = pieces + 3 * tl.program_id(1)
    start, size = tl.load(piece) + tl.load(ids + tl.program_id(0)) * tl.load(piece + 1), tl.load(piece + 2)
    for first in range(0, size, lanes):
        places = first + tl.arange(0, lanes)
        tl.store(words + start + places, 0, mask=places < size)
