"""Places extents in segments, and cuts segments into the blocks that a fill copies. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from weightcache.engines.stored.job import Extent
from weightcache.memory import digests
from weightcache.memory.digests import Span
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import ALIGNMENT, SEGMENT_BYTES, WIDEST_ITEM


@dataclass(frozen=True)
class SegmentLayout:
    size: int
    # Each extent, after its offset in the segment.
    extents: tuple[tuple[int, Extent], ...]


@dataclass(frozen=True)
class Block:
    """A stretch of a segment. What its pieces leave uncovered is padding."""

    segment: int
    offset: int
    size: int
    # Each a whole chunk of an extent, after its offset in the block.
    pieces: tuple[tuple[int, Span], ...]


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
        pieces: list[tuple[int, Span]] = []
        for chunk in digests.chunks(extent.span.size for _, extent in segment.extents):
            start, extent = segment.extents[chunk.run]
            start += chunk.start
            if pieces and start + chunk.size - offset > digests.CHUNK_BYTES:
                yield Block(index, offset, start - offset, tuple(pieces))
                offset, pieces = start, []
            pieces.append(
                (start - offset, Span(extent.span.reader, extent.span.offset + chunk.start, chunk.size))
            )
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
