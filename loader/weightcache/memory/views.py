"""Makes a manifest's tensors from its mapped segments."""

from __future__ import annotations

import gc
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
    was_collecting = gc.isenabled()
    gc.disable()  # or it would walk all the tensors so far, again and again
    try:
        return _make(manifest, segments, copy_all, device)
    except Exception:
        check(manifest)  # only to name the fault, as torch checks each view's bounds
        raise
    finally:
        if was_collecting:
            gc.enable()


def _make(
    manifest: pb.Manifest, segments: Sequence[torch.Tensor], copy_all: bool, device: torch.device | None
) -> dict[str, torch.Tensor]:
    import torch

    views = manifest.tensors[:]
    # Tracking views for autograd would take most of the time, and matters only where they are written to.
    with getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)():
        tensors = _shared_views(views, segments)
    private = [view for view in views if copy_all or view.writable]
    for index, runs in runs_by_segment(private).items():
        for run in runs:
            start, end = run.start - run.start % WIDEST_ITEM, run.start + run.size
            memory = _copy(
                segments[index][start : end + -end % WIDEST_ITEM], device or segments[index].device
            )
            tensors |= {view.name: _view(memory, view, start) for view in run.members}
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


def _shared_views(
    views: Iterable[pb.TensorView], segments: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Each has a storage of its own, or torch would save and copy a whole segment with it."""
    import torch

    part_of = vars(torch._C.StorageBase)["__getitem__"]  # without the public wrapper's cost
    storages = [segment.untyped_storage() for segment in segments]
    blanks: dict[str, tuple[torch.Tensor, int]] = {}
    last, tensors = None, {}
    for view in views:
        if (dtype := view.dtype) not in blanks:
            blanks[dtype] = _typed(segments[0], view), ITEM_BYTES[dtype]
        blank, width = blanks[dtype]
        place = segment, first, end = view.segment, view.storage_start, view.storage_end
        if place != last:  # ties follow each other
            last, storage = place, part_of(storages[segment], slice(first, end or None))
        start, odd = divmod(view.offset - first, width)
        shape, strides = view.shape[:], view.strides[:]
        if odd or len(shape) != len(strides):
            raise ValueError("a fault that torch would let pass")
        tensors[view.name] = blank.data.set_(storage, start, shape, strides)
    return tensors


def _view(memory: torch.Tensor, view: pb.TensorView, first_byte: int) -> torch.Tensor:
    start = (view.offset - first_byte) // ITEM_BYTES[view.dtype]
    return _typed(memory, view).as_strided(view.shape[:], view.strides[:], start)


def _typed(memory: torch.Tensor, view: pb.TensorView) -> torch.Tensor:
    import torch

    if view.dtype in ITEM_BYTES and not hasattr(torch, view.dtype):
        raise CacheMissError(
            f"{view.name} is {view.dtype}, which torch {torch.__version__} lacks; upgrade torch"
        )
    return memory.view(getattr(torch, view.dtype))
