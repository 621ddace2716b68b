"""Notices that a checkpoint's files have changed, without reading them."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from weightcache.protocol import messages as pb

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_WATCHED_SUFFIXES = (".safetensors", ".safetensors.index.json", ".py", *PICKLE_SUFFIXES)
_WATCHED_NAMES = ("config.json", "generation_config.json")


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


def survey(path: Path, known: Iterable[str]) -> list[pb.FileStamp]:
    """Stamp each file that a load of `path` could use, and those of the `known` ones that exist."""
    names, folder = {*_WATCHED_NAMES, *known}, path
    try:
        names |= {name for name in os.listdir(path) if name.endswith(_WATCHED_SUFFIXES) and name[0] != "."}
    except NotADirectoryError:
        names, folder = {path.name}, path.parent
    except OSError:
        pass
    found = []
    for name in sorted(names):
        with contextlib.suppress(OSError):
            found.append(pb.FileStamp(name=os.fsencode(name), **Stamp.of(folder / name)._asdict()))
    return found


def changed_file(source: pb.Source) -> str | None:
    """The name of a file that is new or different. One that has only gone leaves the weights right."""
    before = {file.name: file for file in source.files}
    now = survey(Path(os.fsdecode(source.path)), map(os.fsdecode, before))
    return next((os.fsdecode(file.name) for file in now if before.get(file.name) != file), None)
