"""Places extents in segments, and cuts segments into the blocks that a fill copies. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from weightcache.protocol import messages as pb
from weightcache_daemon.engines.base import Extent, Reader

ALIGNMENT = 512  # what torch's GPU allocator gives, so kernels pick the same code paths
SEGMENT_BYTES = 8 << 30  # each segment costs an engine one more mapping


@dataclass(frozen=True)
class SegmentLayout:
    size: int
    # Each extent, after its offset in the segment.
    extents: tuple[tuple[int, Extent], ...]


@dataclass(frozen=True)
class Piece:
    reader: Reader
    source_offset: int
    block_offset: int
    size: int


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
        size = extent.size + -extent.size % ALIGNMENT
        if end and size and end + size > segment_bytes:
            segments.append(SegmentLayout(end, tuple(placed)))
            placed, end = [], 0
        placed.append((end, extent))
        end += size
    return [*segments, SegmentLayout(max(end, ALIGNMENT), tuple(placed))]


def blocks(segments: Iterable[SegmentLayout], block_bytes: int) -> Iterator[Block]:
    for index, segment in enumerate(segments):
        offsets = range(0, segment.size, block_bytes)
        pieces: list[list[Piece]] = [[] for _ in offsets]
        for start, extent in segment.extents:
            done = 0
            while done < extent.size:
                block, within = divmod(start + done, block_bytes)
                size = min(extent.size - done, block_bytes - within)
                pieces[block].append(Piece(extent.reader, extent.offset + done, within, size))
                done += size
        for offset, inside in zip(offsets, pieces, strict=True):
            yield Block(index, offset, min(block_bytes, segment.size - offset), tuple(inside))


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
                )
