"""Makes a manifest's tensors from its mapped segments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from weightcache.errors import CacheMissError, DeviceError
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import ITEM_BYTES, WIDEST_ITEM, check, runs_by_segment

if TYPE_CHECKING:
    import torch


def make_tensors(
    manifest: pb.Manifest,
    segments: Sequence[torch.Tensor],
    copy_all: bool,
    device: torch.device | None = None,
) -> dict[str, torch.Tensor]:
    """Views of the segments, or of private copies: one for each run of tensors that share bytes.

    The copies are on `device`, or else beside the segments.
    """
    try:
        return _make(manifest, segments, copy_all, device)
    except Exception:
        check(manifest)  # only to name the fault, as torch checks each view's bounds
        raise


def _make(
    manifest: pb.Manifest, segments: Sequence[torch.Tensor], copy_all: bool, device: torch.device | None
) -> dict[str, torch.Tensor]:
    import torch

    # Tracking views for autograd would take most of the time, and matters only where they are written to.
    with getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)():
        tensors = _views(manifest.tensors, segments, 0)
    private = [view for view in manifest.tensors if copy_all or view.writable]
    for index, runs in runs_by_segment(private).items():
        for run in runs:
            start, end = run.start - run.start % WIDEST_ITEM, run.start + run.size
            memory = _copy(
                segments[index][start : end + -end % WIDEST_ITEM], device or segments[index].device
            )
            tensors |= _views(run.members, [memory] * len(segments), start)
    return tensors


def _copy(memory: torch.Tensor, device: torch.device) -> torch.Tensor:
    import torch

    try:
        return memory.to(device, copy=True)
    except torch.OutOfMemoryError:
        raise DeviceError(
            f"{device} has no room for private copies beside the cached weights; free some memory",
            reason=DeviceError.OUT_OF_MEMORY,
        ) from None


def _views(
    views: Iterable[pb.TensorView], memories: Sequence[torch.Tensor], first_byte: int
) -> dict[str, torch.Tensor]:
    typed: dict[tuple[int, str], tuple[torch.Tensor, int]] = {}
    tensors = {}
    for view in views:
        key = view.segment, view.dtype
        if key not in typed:
            typed[key] = _typed(memories[view.segment], view), ITEM_BYTES[view.dtype]
        memory, width = typed[key]
        start, odd = divmod(view.offset - first_byte, width)
        if odd:
            raise ValueError("a tensor is not aligned")
        tensors[view.name] = memory.as_strided(view.shape[:], view.strides[:], start)
    return tensors


def _typed(memory: torch.Tensor, view: pb.TensorView) -> torch.Tensor:
    import torch

    if view.dtype in ITEM_BYTES and not hasattr(torch, view.dtype):
        raise CacheMissError(
            f"{view.name} is {view.dtype}, which torch {torch.__version__} lacks; upgrade torch"
        )
    return memory.view(getattr(torch, view.dtype))
