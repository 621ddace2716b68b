"""Copies objects to a folder, in pieces that outlast a kill. A file gets its name once it is checked."""

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64

from weightcache.errors import WeightCacheError
from weightcache.memory.threads import spread
from weightcache.protocol import messages as pb
from weightcache.protocol.status import format_bytes, printable
from weightcache_daemon.builder.sources.stores.bucket import Bucket, Checksum, Object
from weightcache_daemon.builder.sources.stores.clients import CONNECTIONS

CHECKSUMS_VARIABLE = "WEIGHTCACHE_STORE_CHECKSUMS"
PIECE_BYTES = 32 << 20
_READ_BYTES = 1 << 20
_TRIES = 3
_FILES_AT_ONCE = 4  # not all, so that some can be checked while the rest arrive


class _Piece(NamedTuple):
    of: Object
    offset: int
    size: int


class Download:
    def __init__(self, bucket: Bucket, folder: Path, tell: Callable[..., None]) -> None:
        """`tell` takes a `progress` or a `note` for the keeper."""
        self._bucket, self._folder, self._tell = bucket, folder, tell

    def path_of(self, found: Object, suffix: str = "") -> Path:
        return self._folder / (found.version + suffix)

    def fetch(self, objects: Iterable[Object]) -> None:
        absent = {each: set(self._missing(each)) for each in objects if not self.path_of(each).exists()}
        # A file that lacks nothing gets an empty piece, so that it is checked like the others.
        pieces = [piece for each, own in absent.items() for piece in sorted(own) or [_Piece(each, 0, 0)]]
        # Linux lets one thread at a time write to a file, so the connections share out a few files.
        batch = {each: number // _FILES_AT_ONCE for number, each in enumerate(absent)}
        pieces.sort(key=lambda piece: (batch[piece.of], piece.offset))
        total, needed = sum(each.size for each in absent), sum(each.size for each in pieces)
        if needed > (free := shutil.disk_usage(self._folder).free):
            lack = f"{format_bytes(needed)} more is needed, and {format_bytes(free)} is free"
            raise OSError(errno.ENOSPC, lack, str(self._folder))
        turn, unchecked = threading.Lock(), []

        def take(_: None, piece: _Piece) -> None:
            """Whichever thread completes a file checks it, while the others go on."""
            if piece.size:
                self._copy(piece)
            with turn:
                absent[piece.of].discard(piece)
                if absent[piece.of]:
                    return
            if not self._finish(piece.of):
                unchecked.append(printable(self._bucket.url_of(piece.of)))

        def advance(done: int) -> None:
            self._tell(progress=pb.Progress(done_bytes=total - needed + done, total_bytes=total))

        spread(pieces, nullcontext, take, advance, CONNECTIONS)
        for url in unchecked:
            self._tell(note=f"There is no checksum to compare {url} with, so only its size is checked")

    def _finish(self, found: Object) -> bool:
        """Whether it had a checksum."""
        checksum = None if os.environ.get(CHECKSUMS_VARIABLE) == "off" else self._bucket.checksum(found)
        partial = self.path_of(found, ".partial")
        with partial.open("r+b") as file, ThreadPoolExecutor(1) as beside:
            synced = beside.submit(os.fdatasync, file)  # the disk writes while the cores hash
            is_damaged = checksum and self._digest(found, checksum) != checksum.digest
            synced.result()
        self.path_of(found, ".pieces").unlink()
        if is_damaged:
            partial.unlink()
            raise WeightCacheError(
                f"{self._bucket.url_of(found)} did not arrive with the store's checksum, and was discarded; "
                f"try again, or set {CHECKSUMS_VARIABLE}=off if this store's ETags are no MD5s",
                reason="DownloadFailed",
            )
        partial.rename(self.path_of(found))
        return checksum is not None

    def _digest(self, found: Object, checksum: Checksum) -> bytes:
        if not (sizes := checksum.part_sizes):
            return self._hashed(_Piece(found, 0, found.size), checksum.hasher())
        parts = [_Piece(found, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]
        hasher = checksum.hasher()
        hasher.update(b"".join(spread(parts, nullcontext, lambda _, at: self._hashed(at, checksum.hasher()))))
        return bytes(hasher.digest())

    def _missing(self, found: Object) -> Iterator[_Piece]:
        """A piece that is noted is read again, as a node that lost power may not have written it."""
        for suffix in (".partial", ".pieces"):
            self.path_of(found, suffix).touch()
        noted = dict(
            line.partition(b" ")[::2] for line in self.path_of(found, ".pieces").read_bytes().split(b"\n")
        )
        for offset in range(0, found.size, PIECE_BYTES):
            piece, digest = (
                _Piece(found, offset, min(PIECE_BYTES, found.size - offset)),
                noted.get(b"%d" % offset),
            )
            if not digest or digest != self._hashed(piece, xxh3_64()).hex().encode():
                yield piece

    def _copy(self, piece: _Piece) -> None:
        """The client repeats a request that fails, but not one whose answer breaks off."""
        from botocore.exceptions import HTTPClientError, IncompleteReadError

        for tries_left in reversed(range(_TRIES)):
            body = self._bucket.open(*piece)
            try:
                return self._write(piece, body)
            except (HTTPClientError, IncompleteReadError):
                if not tries_left:
                    raise
        return None

    def _write(self, piece: _Piece, body: Any) -> None:
        hasher = xxh3_64()
        with closing(body), self.path_of(piece.of, ".partial").open("r+b") as file:
            file.seek(piece.offset)
            while data := body.read(_READ_BYTES):
                hasher.update(data)
                file.write(data)
            if file.tell() != piece.offset + piece.size:
                raise ValueError("the store did not send the range that was asked for")
        with self.path_of(piece.of, ".pieces").open("a") as notes:
            notes.write(f"{piece.offset} {hasher.hexdigest()}\n")

    def _hashed(self, piece: _Piece, hasher: Any) -> bytes:
        with self.path_of(piece.of, ".partial").open("rb", buffering=0) as file:
            file.seek(piece.offset)
            while data := file.read(min(_READ_BYTES, piece.offset + piece.size - file.tell())):
                hasher.update(data)
        return bytes(hasher.digest())
