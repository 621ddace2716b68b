"""Copies extents into segments, and digests them on the way.

Each thread reads a block into its lane's window while the lane sends its last one to the device.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from weightcache import digests
from weightcache.devices import Device, Lane
from weightcache.digests import Span
from weightcache.parallel import spread
from weightcache_daemon.builder.layout import Block, SegmentLayout, blocks


def fill(
    device: Device,
    segments: Sequence[SegmentLayout],
    addresses: Sequence[int],
    on_progress: Callable[[int], None],
) -> dict[Span, bytes]:
    """Return each extent's digest. `on_progress` gets the bytes done, on the calling thread."""

    def copy(lane: Lane, block: Block) -> list[bytes]:
        with lane.window(addresses[block.segment] + block.offset, block.size) as window:
            return _read(block, window)

    work = list(blocks(segments))
    largest = max(block.size for block in work)
    found = spread(work, lambda: device.lane(largest + -largest % mmap.PAGESIZE), copy, on_progress)
    spans = [extent.span for segment in segments for _, extent in segment.extents]
    return dict(zip(spans, digests.from_chunks([span.size for span in spans], chain(*found)), strict=True))


def segment_digest(run_digests: Iterable[bytes]) -> str:
    """From those of its runs that are not empty, in order."""
    return digests.combine(run_digests).hex()


def _read(block: Block, window: memoryview) -> list[bytes]:
    """Padding is zeroed, as the window still holds an earlier block."""
    found, end = [], 0
    for start, span in block.pieces:
        window[end:start] = bytes(start - end)
        end = start + span.size
        found.append(digests.read_digesting(span, window[start:end]))
    window[end:] = bytes(block.size - end)
    return found
