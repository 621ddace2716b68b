"""Checks downloaded files against the checksums that the hub gave for them."""

import hashlib
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from weightcache.checkpoint.files import Files, reading
from weightcache.errors import InvalidModelError
from weightcache.memory.threads import spread

# SHA-256 for a large file, and git's SHA-1 for a small one.
_CHECKSUM = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_READ_BYTES = 1 << 20


class Claim(NamedTuple):
    path: Path
    size: int
    checksum: str


def claims(files: Files) -> dict[str, Claim]:
    """By name, for the files that have a checksum."""
    found = {}
    with reading(files.folder):
        for name, stamp in {**files.weights, **files.companions, **files.others}.items():
            checksum = _from_cache(files.folder / name) or _from_record(files.folder, name)
            if checksum and _CHECKSUM.fullmatch(checksum):
                found[name] = Claim(files.folder / name, stamp.size, checksum)
    return found


def check(all_claims: list[Claim]) -> None:
    spread(all_claims, nullcontext, lambda _, claim: _check(claim))


def _from_cache(path: Path) -> str | None:
    """In a hub cache, a file is a link to a blob that is named by its checksum."""
    while path.is_symlink():
        path = path.parent / os.readlink(path)
        if path.parent.name == "blobs":
            return path.name
    return None


def _from_record(folder: Path, name: str) -> str | None:
    """`hf download --local-dir` leaves the commit, the checksum and the time."""
    try:
        _, checksum, saved = (folder / ".cache/huggingface/download" / f"{name}.metadata").read_text().split()
        edited_since = (folder / name).stat().st_mtime > float(saved)
    except (OSError, ValueError):
        return None
    return None if edited_since else checksum


def holds(claim: Claim) -> bool:
    return _checksum(claim) == claim.checksum


def _checksum(claim: Claim) -> str:
    is_large = len(claim.checksum) == 64
    hasher = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % claim.size, usedforsecurity=False)
    with reading(claim.path), claim.path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            hasher.update(data)
    return hasher.hexdigest()


def _check(claim: Claim) -> None:
    if (found := _checksum(claim)) != claim.checksum:
        raise InvalidModelError(
            f"{claim.path} has the checksum {found} and the hub gave {claim.checksum}; "
            f"delete {claim.path.resolve()} and download it again"
        )
