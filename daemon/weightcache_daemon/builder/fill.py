"""Copies extents into segments, and digests them.

Each thread reads a block into its lane's window while the lane sends its last one to the device.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from weightcache.memory import digests
from weightcache.memory.devices import Device, Digester, Lane, Place
from weightcache.memory.digests import Span
from weightcache.memory.threads import spread
from weightcache_daemon.builder import memory_digests
from weightcache_daemon.builder.bulk import BulkReader
from weightcache_daemon.builder.layout import Block, SegmentLayout, blocks


def fill(
    device: Device,
    segments: Sequence[SegmentLayout],
    addresses: Sequence[int],
    on_progress: Callable[[int], None],
) -> dict[Span, bytes]:
    """Return each extent's digest. `on_progress` gets the bytes done, on the calling thread."""
    digester = device.digester(sum(segment.size for segment in segments))

    def copy(lane: Lane, block: Block) -> list[bytes | Place]:
        address = addresses[block.segment] + block.offset
        with lane.window(address, block.size) as window:
            return _read(block, window, address, digester, bulk)

    work = list(blocks(segments))
    largest = max(block.size for block in work)
    spans = [extent.span for segment in segments for _, extent in segment.extents]
    with BulkReader(spans if digester else ()) as bulk:
        found = [
            *chain(*spread(work, lambda: device.lane(largest + -largest % mmap.PAGESIZE), copy, on_progress))
        ]
    late = iter(memory_digests.digest(device, digester, [each for each in found if isinstance(each, Place)]))
    whole = (next(late) if isinstance(each, Place) else each for each in found)
    return dict(zip(spans, digests.from_chunks([span.size for span in spans], whole), strict=True))


def segment_digest(run_digests: Iterable[bytes]) -> str:
    """From those of its runs that are not empty, in order."""
    return digests.combine(run_digests).hex()


def _read(
    block: Block, window: memoryview, address: int, digester: Digester | None, bulk: BulkReader
) -> list[bytes | Place]:
    """Each piece's digest, or its place if that is left to the device."""
    found: list[bytes | Place] = []
    end = 0
    for start, span in block.pieces:
        window[end:start] = bytes(start - end)  # padding, where the window still holds an earlier block
        end = start + span.size
        if digester and digester.takes(place := Place(address + start, span.size)):
            bulk.read(span, window[start:end])
            found.append(place)
        else:
            found.append(digests.read_digesting(span, window[start:end]))
    window[end:] = bytes(block.size - end)
    return found
