"""Places extents in segments, and cuts segments into the blocks that a fill copies. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from weightcache.engines.stored.job import Extent
from weightcache.memory import digests
from weightcache.memory.digests import Span
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import ALIGNMENT, SEGMENT_BYTES, WIDEST_ITEM

_CHUNKS_IN_BLOCK = 2  # with fewer, slow cores lose to contention for the GIL


@dataclass(frozen=True)
class SegmentLayout:
    size: int
    # Each extent, after its offset in the segment.
    extents: tuple[tuple[int, Extent], ...]


class Piece(NamedTuple):
    """Whole chunks of an extent."""

    # In its block.
    start: int
    span: Span
    extent: Span


@dataclass(frozen=True)
class Block:
    """A stretch of a segment. What its pieces leave uncovered is padding."""

    segment: int
    offset: int
    size: int
    pieces: tuple[Piece, ...]


def plan(extents: Iterable[Extent], segment_bytes: int = SEGMENT_BYTES) -> list[SegmentLayout]:
    """Keeps the order, so that files are read forwards. A larger extent gets a segment to itself."""
    segments = []
    placed: list[tuple[int, Extent]] = []
    end = 0
    for extent in extents:
        size = extent.lead + extent.span.size
        size += -size % ALIGNMENT
        if end and size and end + size > segment_bytes:
            segments.append(SegmentLayout(end, tuple(placed)))
            placed, end = [], 0
        placed.append((end + extent.lead, extent))
        end += size
    return [*segments, SegmentLayout(max(end, ALIGNMENT), tuple(placed))]


def blocks(segments: Iterable[SegmentLayout]) -> Iterator[Block]:
    """Small chunks share a block, which saves driver calls."""
    for index, segment in enumerate(segments):
        offset = 0
        pieces: list[Piece] = []
        for run, at, size in digests.chunks(
            (each.span.size for _, each in segment.extents), _CHUNKS_IN_BLOCK
        ):
            start, extent = segment.extents[run]
            start += at
            if pieces and start + size - offset > _CHUNKS_IN_BLOCK * digests.CHUNK_BYTES:
                yield Block(index, offset, start - offset, tuple(pieces))
                offset, pieces = start, []
            pieces.append(Piece(start - offset, extent.span.part(at, size), extent.span))
        yield Block(index, offset, segment.size - offset, tuple(pieces))


def tensor_views(segments: Iterable[SegmentLayout]) -> Iterator[pb.TensorView]:
    for index, segment in enumerate(segments):
        for start, extent in segment.extents:
            for view in extent.views:
                yield pb.TensorView(
                    name=view.name,
                    dtype=view.dtype,
                    shape=view.shape,
                    strides=view.strides,
                    segment=index,
                    offset=start + view.offset,
                    writable=extent.writable,
                    storage_start=start - extent.lead,
                    storage_end=start + extent.span.size or WIDEST_ITEM,
                )
