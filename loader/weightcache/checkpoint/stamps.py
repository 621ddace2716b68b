"""Tells files apart without reading them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """The same wherever the file's volume is mounted. No tool can put `changed_ns` back."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        found = path.stat()
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def digest_of(stamps: Iterable[Stamp]) -> str:
    return hashlib.sha256(repr(sorted(map(tuple, stamps))).encode()).hexdigest()[:32]
