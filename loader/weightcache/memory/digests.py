"""Digests of runs of bytes. A run is cut into chunks from its own start, so threads can share the work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple, Protocol

import xxhash

from weightcache.memory.threads import spread

CHUNK_BYTES = 8 << 20  # smaller ones lose to contention for the GIL
_SLICE_BYTES = 2 << 20  # about a core's own cache; at half this, contention for the GIL can double a fill


class Reader(Protocol):
    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill `target` from `offset` on. Called from many threads at once."""


class Span(NamedTuple):
    reader: Reader
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Span":
        return Span(self.reader, self.offset + start, size)


class Chunk(NamedTuple):
    run: int
    start: int
    size: int


def combine(parts: Iterable[bytes | memoryview]) -> bytes:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)  # unlike the one-shot calls, this lets go of the GIL
    return hasher.digest()


def read_digesting(span: Span, target: memoryview) -> bytes:
    """Read a chunk into `target`. Each slice is digested while it is still in the cache, which is faster."""

    def slices() -> Iterator[memoryview]:
        for start in range(0, span.size, _SLICE_BYTES):
            part = target[start : min(start + _SLICE_BYTES, span.size)]
            span.reader.read_into(part, span.offset + start)
            yield part

    return combine(slices())


def chunks(sizes: Iterable[int], at_once: int = 1) -> list[Chunk]:
    step = at_once * CHUNK_BYTES
    return [
        Chunk(run, start, min(step, size - start))
        for run, size in enumerate(sizes)
        for start in range(0, size, step)
    ]


def from_chunks(sizes: Iterable[int], chunk_digests: Iterable[bytes]) -> list[bytes]:
    """Each run's digest, from those of all the chunks in order."""
    rest = iter(chunk_digests)
    return [combine(islice(rest, -(-size // CHUNK_BYTES))) for size in sizes]


def of_spans(spans: Sequence[Span]) -> list[bytes]:
    def digest(buffer: memoryview, chunk: Chunk) -> bytes:
        return read_digesting(spans[chunk.run].part(chunk.start, chunk.size), buffer)

    sizes = [span.size for span in spans]
    found = spread(chunks(sizes), lambda: nullcontext(memoryview(bytearray(CHUNK_BYTES))), digest)
    return from_chunks(sizes, found)
