"""Copies stretches of host memory into one block of a device's memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# Bytes in host memory, after their offset in the block.
Piece = tuple[int, torch.Tensor]


class Copy:
    """Made at once. With no GPU, this stands in for `GpuCopy`."""

    def __init__(self, pieces: Sequence[Piece], size: int, device: torch.device) -> None:
        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self._start(pieces)

    def _start(self, pieces: Sequence[Piece]) -> None:
        for offset, source in pieces:
            self._block[offset : offset + len(source)].copy_(source, non_blocking=True)

    def claim(self) -> torch.Tensor:
        """The block, for work that is queued from now on. Call it before dropping the copy, too."""
        return self._block


class GpuCopy(Copy):
    """Runs on a side stream, into a block that belongs to the caller's.

    The allocator so reuses a layer's block at once. One of the side stream's would be held until the GPU
    had caught up, and a host that runs ahead would take a new block for every layer.
    """

    def __init__(self, pieces: Sequence[Piece], size: int, side: torch.cuda.Stream) -> None:
        self._side, self._owner = side, torch.cuda.current_stream(side.device)
        super().__init__(pieces, size, side.device)

    def _start(self, pieces: Sequence[Piece]) -> None:
        self._side.wait_stream(self._owner)  # queued kernels may still use what the block last held
        try:
            with torch.cuda.stream(self._side):
                super()._start(pieces)
            self._done = self._side.record_event()
        except BaseException:
            self._owner.wait_stream(self._side)
            raise

    def claim(self) -> torch.Tensor:
        stream = torch.cuda.current_stream(self._side.device)
        stream.wait_event(self._done)
        if stream != self._owner:
            self._block.record_stream(stream)
        return self._block
