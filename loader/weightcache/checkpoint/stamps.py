"""Tells files apart without reading them."""

import fcntl
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_F_GET_SEALS = 1034  # which some builds of Python lack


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


def hides_edits(path: Path) -> bool:
    """On tmpfs a write through mmap changes no time. Only files in memory have seals to ask for."""
    try:
        with path.open("rb", buffering=0) as file:
            fcntl.fcntl(file, _F_GET_SEALS)
    except OSError:
        return False
    return True


def digest_of(stamps: Iterable[Stamp]) -> str:
    return hashlib.sha256(repr(sorted(map(tuple, stamps))).encode()).hexdigest()[:32]
