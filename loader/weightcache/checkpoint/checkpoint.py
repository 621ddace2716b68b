"""A checkpoint whose headers have been read and found whole, and the digest of its bytes."""

import json
import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from weightcache.checkpoint.files import Files, only_pickles, reading
from weightcache.checkpoint.header import MAX_TENSORS, StoredTensor, read_header
from weightcache.checkpoint.stamps import Stamp
from weightcache.errors import InvalidModelError
from weightcache.memory import digests
from weightcache.memory.digests import Span


class FileReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        # A write through mmap changes the file's times only if it finds its page clean.
        with suppress(OSError):  # a read-only file system may have no such call
            os.fdatasync(self.descriptor)

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            try:
                count = os.preadv(self.descriptor, [target], offset)
            except OSError:
                with reading(self.path):  # only now, as time spent with the GIL limits a fill
                    raise
            if not count:
                raise InvalidModelError(f"{self.path} got shorter while it was read; try again")
            target, offset = target[count:], offset + count


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    # Empty for pickles, whose tensors only torch can find.
    tensors: tuple[StoredTensor, ...]
    readers: Mapping[Path, FileReader]
    # Those that a later file holds too, as a patch does.
    overlaid: tuple[StoredTensor, ...] = ()

    @property
    def stored_bytes(self) -> int:
        if self.files.are_pickled:
            return sum(stamp.size for stamp in self.files.weights.values())
        return sum(tensor.size for tensor in self.tensors)

    def span(self, tensor: StoredTensor) -> Span:
        return Span(self.readers[tensor.path], tensor.offset, tensor.size)

    def digest(self, known: Mapping[Span, bytes] = MappingProxyType({})) -> str:
        """Of each tensor's name, type, shape and bytes, so however they are spread over files.

        Reads only the spans whose digests are not `known`.
        """
        tensors = sorted([*self.overlaid, *self.tensors], key=lambda tensor: tensor.name)
        unread = [span for span in map(self.span, tensors) if span not in known]
        found = {**known, **dict(zip(unread, digests.of_spans(unread), strict=True))}
        parts = [
            json.dumps([tensor.name, tensor.dtype, tensor.shape]).encode() + found[self.span(tensor)]
            for tensor in tensors
        ]
        if whole := self.files.weights if self.files.are_pickled else self.files.others:
            parts.append(digest_of_large_files(self.files.folder, whole).encode())
        self.check_unchanged()
        return digests.combine(parts).hex()

    def check_as_stored(self) -> None:
        """For an engine that cannot tell which tensors its model needs."""
        files = self.files
        if files.are_pickled:
            raise only_pickles(files.folder, min(files.weights))
        if absent := min(files.listed.keys() - {tensor.name for tensor in self.tensors}, default=None):
            raise InvalidModelError(
                f"{files.folder / files.listed[absent]} lacks {absent!r}, which the index lists; "
                "copy it again"
            )

    def check_unchanged(self) -> None:
        """Call after reading: a file that was replaced meanwhile may have given a mix of two models."""
        with reading(self.files.folder):
            for name, before in {**self.files.weights, **self.files.companions, **self.files.others}.items():
                if Stamp.of(self.files.folder / name) != before:
                    raise InvalidModelError(
                        f"{self.files.folder / name} changed while it was read; try again"
                    )


def open_checkpoint(files: Files) -> Checkpoint:
    tensors: dict[str, StoredTensor] = {}
    overlaid: list[StoredTensor] = []
    with reading(files.folder):
        readers = {files.folder / name: FileReader(files.folder / name) for name in files.weights}
        if files.are_pickled:
            return Checkpoint(files, (), readers)
        for path in readers:
            for tensor in read_header(path, MAX_TENSORS - len(tensors) - len(overlaid)):
                if earlier := tensors.get(tensor.name):
                    overlaid.append(earlier)
                tensors[tensor.name] = tensor  # the last file wins, as in transformers
    if overlaid and not files.listed:
        first = overlaid[0]
        raise InvalidModelError(
            f"{first.path} and {tensors[first.name].path.name} both hold {first.name!r}; "
            "give the one file to serve"
        )
    if not tensors:
        raise InvalidModelError(f"the checkpoint in {files.folder} holds no tensors; check the path")
    return Checkpoint(files, tuple(tensors.values()), readers, tuple(overlaid))


def digest_of_files(folder: Path, names: Iterable[str]) -> str:
    """For small files."""
    with reading(folder):
        return digests.combine(
            os.fsencode(name) + digests.combine([(folder / name).read_bytes()]) for name in sorted(names)
        ).hex()


def digest_of_large_files(folder: Path, names: Iterable[str]) -> str:
    with reading(folder):
        spans = {
            name: Span(FileReader(folder / name), 0, (folder / name).stat().st_size) for name in sorted(names)
        }
    found = digests.of_spans(list(spans.values()))
    return digests.combine(os.fsencode(name) + each for name, each in zip(spans, found, strict=True)).hex()
