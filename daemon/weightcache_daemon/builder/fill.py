"""Copies extents into segments and digests them on the way, or digests what segments already hold.

Each thread reads a block into its lane's window while the lane sends its last one to the device.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import xxhash

from weightcache.devices import Device, Lane
from weightcache_daemon.builder.layout import Block, SegmentLayout, blocks

# Smaller blocks and more threads both lose their gain to contention for the GIL.
BLOCK_BYTES = 8 << 20
MAX_THREADS = 12
_REPORT_SECONDS = 0.1


def fill(
    device: Device,
    segments: Sequence[SegmentLayout],
    addresses: Sequence[int],
    on_progress: Callable[[int], None],
) -> list[str]:
    """Return each segment's digest. `on_progress` gets the bytes done, on the calling thread."""

    def copy(lane: Lane, block: Block) -> bytes:
        with lane.window(addresses[block.segment] + block.offset, block.size) as window:
            _read(block, window)
            return _digest(window)

    return _digest_segments(device, segments, BLOCK_BYTES, copy, on_progress)


def digest_resident(
    device: Device, sizes: Sequence[int], addresses: Sequence[int], block_bytes: int
) -> list[str]:
    def read(lane: Lane, block: Block) -> bytes:
        return _digest(lane.read(addresses[block.segment] + block.offset, block.size))

    return _digest_segments(
        device, [SegmentLayout(size, ()) for size in sizes], block_bytes, read, lambda _: None
    )


def _digest(data: memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(data)  # unlike the one-shot calls, this always lets go of the GIL
    return hasher.digest()


def _digest_segments(
    device: Device,
    segments: Sequence[SegmentLayout],
    block_bytes: int,
    digest_block: Callable[[Lane, Block], bytes],
    on_progress: Callable[[int], None],
) -> list[str]:
    work = list(blocks(segments, block_bytes))
    queue = deque(enumerate(work))
    digests = [b""] * len(work)
    threads = min(MAX_THREADS, len(os.sched_getaffinity(0)), len(work))
    done = [0] * threads

    def drain(thread: int) -> None:
        with device.lane(block_bytes) as lane:
            for index, block in _take_all(queue):
                digests[index] = digest_block(lane, block)
                done[thread] += block.size

    with ThreadPoolExecutor(threads) as pool:
        running = {pool.submit(drain, thread) for thread in range(threads)}
        try:
            while running:
                finished, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                on_progress(sum(done))
        finally:
            queue.clear()  # after a failure, stops the other threads

    totals = [xxhash.xxh3_128() for _ in segments]
    for block, digest in zip(work, digests, strict=True):
        totals[block.segment].update(digest)
    return [total.hexdigest() for total in totals]


def _take_all(queue: deque[tuple[int, Block]]) -> Iterator[tuple[int, Block]]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


def _read(block: Block, window: memoryview) -> None:
    """Padding is zeroed, as the window still holds an earlier block."""
    end = 0
    for piece in block.pieces:
        window[end : piece.block_offset] = bytes(piece.block_offset - end)
        end = piece.block_offset + piece.size
        piece.reader.read_into(window[piece.block_offset : end], piece.source_offset)
    window[end:] = bytes(block.size - end)
