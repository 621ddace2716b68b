"""Copies extents into segments, and digests them.

Each thread reads a block into a lane's window, while the lane sends earlier ones to the device.
"""

import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

from weightcache.memory import digests
from weightcache.memory.devices import Device, Place
from weightcache.memory.digests import Span
from weightcache.memory.threads import MAX_THREADS, spread
from weightcache_daemon.builder import memory_digests
from weightcache_daemon.builder.bulk import BulkReader
from weightcache_daemon.builder.layout import Block, SegmentLayout, blocks

_SWITCH_SECONDS = 0.00005


def fill(
    device: Device,
    segments: Sequence[SegmentLayout],
    addresses: Sequence[int],
    on_progress: Callable[[int], None],
) -> dict[Span, bytes]:
    """Return each extent's digest. `on_progress` gets the bytes done, on the calling thread."""
    digester = device.digester(sum(segment.size for segment in segments))
    placed = [
        (extent.span, Place(address + start, extent.span.size))
        for segment, address in zip(segments, addresses, strict=True)
        for start, extent in segment.extents
    ]
    on_device = {span: place for span, place in placed if digester and digester.takes(place)}
    on_host = [span for span, _ in placed if span not in on_device]
    work = list(blocks(segments))
    # Any sooner, the preparation would hold up the start of the other threads.
    in_full_swing = work[min(2 * MAX_THREADS, len(work) - 1)]

    def copy(_: None, block: Block) -> list[bytes]:
        if digester and block is in_full_swing:
            digester.prepare()
        with lane.window(addresses[block.segment] + block.offset, block.size) as window:
            return _read(block, window, on_device, bulk)

    with (
        _short_turns(),
        ThreadPoolExecutor(1) as beside,
        BulkReader(on_device) as bulk,
        device.lane(max(block.size for block in work)) as lane,
    ):
        chunk_digests = chain(*spread(work, device.current, copy, on_progress))
        device.wait()
        # The device digests while the lane closes.
        late = beside.submit(memory_digests.digest, device, digester, [*on_device.values()])
    early = digests.from_chunks([span.size for span in on_host], chunk_digests)
    found = dict(zip([*on_host, *on_device], [*early, *late.result()], strict=True))
    return {span: found[span] for span, _ in placed}


def segment_digest(run_digests: Iterable[bytes]) -> str:
    """From those of its runs that are not empty, in order."""
    return digests.combine(run_digests).hex()


def _read(block: Block, window: memoryview, on_device: Container[Span], bulk: BulkReader) -> list[bytes]:
    """Gives the digests of the chunks that are not left to the device."""
    found: list[bytes] = []
    end = 0
    for start, span, extent in block.pieces:
        window[end:start] = bytes(start - end)  # padding, where the window still holds an earlier block
        end = start + span.size
        if extent in on_device:
            bulk.read(span, window[start:end])
        else:
            for _, at, size in digests.chunks([span.size]):
                found.append(digests.read_digesting(span.part(at, size), window[start + at :]))
    window[end:] = bytes(block.size - end)
    return found


@contextmanager
def _short_turns() -> Iterator[None]:
    """Or a thread that imports the digester's compiler would stall the others for 5 ms at each call."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
