"""The rules that a manifest obeys."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from weightcache.errors import ProtocolError
from weightcache.protocol import messages as pb

T = TypeVar("T")

MANIFEST_VERSION = 1
ALIGNMENT = 512  # what torch's GPU allocator gives, so kernels pick the same code paths
SEGMENT_BYTES = 8 << 30  # each segment costs an engine one more mapping
_MAX_AXES = 64
_INDEX_LIMIT = 1 << 63  # torch counts in int64
DEFAULT_COMPONENT = "model"

# Bytes per element, by torch's name for the type.
ITEM_BYTES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["uint32", "int32", "float32"], 4),
    **dict.fromkeys(["uint64", "int64", "float64", "complex64"], 8),
    "complex128": 16,
}
WIDEST_ITEM = max(ITEM_BYTES.values())


@dataclass(frozen=True)
class Run(Generic[T]):
    """Bytes that some tensors cover with no gap, and that no other tensor touches."""

    start: int
    size: int
    members: tuple[T, ...]


def engine_device(manifest: pb.Manifest) -> str:
    """The device on which engines run it."""
    return manifest.runs_on or manifest.device


def runs(spans: Iterable[tuple[int, int, T]]) -> Iterator[Run[T]]:
    """Group members whose bytes overlap, each given after its start and size. An empty one stands alone."""
    members: list[T] = []
    first = end = 0
    for start, size, member in sorted(spans, key=lambda span: span[0]):
        if not size:
            yield Run(start, 0, (member,))
            continue
        if members and start >= end:
            yield Run(first, end - first, tuple(members))
            members = []
        first = first if members else start
        end = max(end, start + size)
        members.append(member)
    if members:
        yield Run(first, end - first, tuple(members))


def runs_by_segment(views: Iterable[pb.TensorView]) -> dict[int, list[Run[pb.TensorView]]]:
    spans: dict[int, list[tuple[int, int, pb.TensorView]]] = {}
    for view in views:
        spans.setdefault(view.segment, []).append((view.offset, view_bytes(view), view))
    return {segment: list(runs(inside)) for segment, inside in spans.items()}


def view_bytes(view: pb.TensorView) -> int:
    return span_bytes(view.dtype, view.shape, view.strides)


def span_bytes(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from a tensor's first byte to just past its last."""
    last = 0
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0
        last += (size - 1) * stride
    return (last + 1) * ITEM_BYTES[dtype]


def resident_bytes(manifest: pb.Manifest) -> int:
    return sum(segment.size for segment in manifest.segments)


def check(manifest: pb.Manifest) -> None:
    """Raise unless every tensor lies aligned and whole inside its segment."""
    check_outline(manifest)
    sizes = [segment.size for segment in manifest.segments]
    for view in manifest.tensors:
        if problem := _problem(view, sizes):
            raise ProtocolError(f"the manifest's tensor {view.name!r} {problem}; restart the keeper")


def check_outline(manifest: pb.Manifest) -> None:
    """All but the tensors."""
    if manifest.version != MANIFEST_VERSION:
        raise ProtocolError(
            f"the keeper's manifest has version {manifest.version} and this loader reads version "
            f"{MANIFEST_VERSION}; use one release of weightcache for both"
        )
    if not all(0 < each.size < _INDEX_LIMIT and each.size % WIDEST_ITEM == 0 for each in manifest.segments):
        raise ProtocolError("the manifest has a segment of an impossible size; restart the keeper")


def problem_with_shape(shape: Sequence[int]) -> str | None:
    if len(shape) > _MAX_AXES:
        return f"has over {_MAX_AXES} axes"
    if math.prod(filter(None, shape)) >= _INDEX_LIMIT // WIDEST_ITEM:
        return "has more elements than torch can count"
    return None


def _problem(view: pb.TensorView, sizes: Sequence[int]) -> str | None:
    shape, strides, dtype, offset = view.shape[:], view.strides[:], view.dtype, view.offset
    if dtype not in ITEM_BYTES:
        return f"has the unknown dtype {dtype!r}"
    if len(shape) != len(strides):
        return "has a different number of sizes and strides"
    if offset % ITEM_BYTES[dtype]:
        return "is not aligned"
    if view.segment >= len(sizes):
        return "is in a segment that does not exist"
    if offset + span_bytes(dtype, shape, strides) > sizes[view.segment]:
        return "reaches past the end of its segment"
    if strides and max(strides) >= _INDEX_LIMIT:
        return "has a stride that torch cannot hold"
    return problem_with_shape(shape)
