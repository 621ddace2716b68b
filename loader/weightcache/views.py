"""Makes a checked manifest's tensors from its mapped segments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from weightcache.errors import CacheMissError, DeviceError
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import ITEM_BYTES, WIDEST_ITEM, runs_by_segment

if TYPE_CHECKING:
    import torch


def make_tensors(
    manifest: pb.Manifest, segments: Sequence[torch.Tensor], copy_all: bool
) -> dict[str, torch.Tensor]:
    """Views of the segments, or of private copies: one for each run of tensors that share bytes."""
    tensors = _views(manifest.tensors, segments, 0)
    private = [view for view in manifest.tensors if copy_all or view.writable]
    for index, runs in runs_by_segment(private).items():
        for run in runs:
            start, end = run.start - run.start % WIDEST_ITEM, run.start + run.size
            memory = _copy(segments[index][start : end + -end % WIDEST_ITEM])
            tensors |= _views(run.members, [memory] * len(segments), start)
    return tensors


def _copy(memory: torch.Tensor) -> torch.Tensor:
    import torch

    try:
        return memory.clone()
    except torch.OutOfMemoryError:
        raise DeviceError(
            f"{memory.device} has no room for private copies beside the cached weights", reason="OutOfMemory"
        ) from None


def _views(
    views: Iterable[pb.TensorView], memories: Sequence[torch.Tensor], first_byte: int
) -> dict[str, torch.Tensor]:
    import torch

    typed: dict[tuple[int, str], torch.Tensor] = {}
    tensors = {}
    for view in views:
        key = view.segment, view.dtype
        if key not in typed:
            if not hasattr(torch, view.dtype):
                raise CacheMissError(f"{view.name} is {view.dtype}, which torch {torch.__version__} lacks")
            typed[key] = memories[view.segment].view(getattr(torch, view.dtype))
        start = (view.offset - first_byte) // ITEM_BYTES[view.dtype]
        tensors[view.name] = typed[key].as_strided(view.shape[:], view.strides[:], start)
    return tensors
