"""Opens the compile caches to the users that the cache folder's own mode lets in."""

import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

from weightcache.tuning.caches import CacheDir, software_key

_ACL_VERSION = 2
_ACL_TAGS = {0x01: 6, 0x04: 3, 0x20: 0}  # owner, group and others, with their places in a mode
_NO_ID = 0xFFFFFFFF


def create(folder: CacheDir) -> None:
    """Raises OSError if this user cannot write there."""
    for path in (folder.tables, folder.compiled):
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(0, f"{path} is not writable")
    if shared := _shared_bits(folder):
        # A default ACL outranks each writer's umask. Without ACLs, `open_up` still covers our own files.
        entries = (
            struct.pack("<HHI", tag, (0o700 | shared) >> at & 7, _NO_ID) for tag, at in _ACL_TAGS.items()
        )
        with suppress(OSError):
            acl = struct.pack("<I", _ACL_VERSION) + b"".join(entries)
            os.setxattr(folder.compiled, "system.posix_acl_default", acl)
        own = folder.compiled / software_key()
        own.mkdir(exist_ok=True)
        for path in (folder.compiled, own):
            _open(path, shared)


def open_up(folder: CacheDir) -> None:
    """Even to use a finished module, FlashInfer writes to its lock, its log and ninja's files."""
    if shared := _shared_bits(folder):
        for parent, _, files in os.walk(folder.compiled):
            for path in (Path(parent), *(Path(parent, name) for name in files)):
                _open(path, shared)


def _open(path: Path, shared: int) -> None:
    with suppress(OSError):  # another user's, or gone
        mode = path.lstat().st_mode
        wanted = mode | (shared if mode & stat.S_IXUSR else shared & 0o666)
        if wanted != mode and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(wanted))


def _shared_bits(folder: CacheDir) -> int:
    mode = folder.path.stat().st_mode if folder.path.exists() else 0
    return 0o077 if mode & stat.S_IWOTH else 0o070 if mode & stat.S_IWGRP else 0
