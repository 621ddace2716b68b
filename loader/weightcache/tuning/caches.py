"""The folder of tuning tables and compile caches that a keeper and its engines share."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import os
import platform
import re
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from weightcache.engines.registry import DIALECTS
from weightcache.errors import ProtocolError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import CACHE_DIR_VARIABLE

log = logging.getLogger("weightcache")

OFF = "off"
_KEY = re.compile(r"[0-9a-f]{32}")
_ENGINES = [name for name, dialect in DIALECTS.items() if dialect.keys_compile_caches]
_COMPILERS = ("flashinfer", "torch", "triton", *_ENGINES)
_RECORD = re.compile(rf"({'|'.join(_COMPILERS)})[-_].*\.dist-info$")
_FLASHINFER = "FLASHINFER_WORKSPACE_BASE"
_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_FOLDERS = {
    _FLASHINFER: "flashinfer",
    _INDUCTOR: "inductor",
    "TRITON_CACHE_DIR": "triton",
    **{each.cache_variable: each.name for each in DIALECTS.values()},
}


@dataclass(frozen=True)
class CacheDir:
    path: Path

    @property
    def tables(self) -> Path:
        return self.path / "tables"

    @property
    def compiled(self) -> Path:
        return self.path / "compiled"

    def table(self, environment: Mapping[str, str], name: str) -> Path:
        if not _KEY.fullmatch(name):
            raise ProtocolError(f"{name[:80]!r} is not the name of a tuning table")
        return self.tables / key_of(dict(environment)) / f"{name}.json"


def entries_in(table: Path) -> int:
    """None of them, if the file is gone or damaged."""
    try:
        return sum(not key.startswith("_") for key in dict(json.loads(table.read_text("utf-8"))))
    except (OSError, TypeError, ValueError):
        return 0


def key_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def software_key() -> str:
    """Of all that compiles, with where it is installed: FlashInfer rebuilds when a path differs.

    The tools key their entries by GPU themselves. Names are listed, as reading metadata would slow an attach.
    """
    sites = {
        next((site for site in sys.path if os.access(f"{site or '.'}/{name}/__init__.py", os.F_OK)), None)
        for name in _COMPILERS
    }
    installed = []
    for site in sorted(Path(each).absolute() for each in sites if each is not None):
        with suppress(OSError):
            records = sorted(filter(_RECORD.match, os.listdir(site)))
            installed += [os.path.join(site, name) for name in records]
    return key_of([sys.implementation.cache_tag, platform.machine(), installed])


def locate(preparation: pb.Preparation) -> CacheDir | None:
    """As an engine finds it. The keeper may see it under another path."""
    given = os.environ.get(CACHE_DIR_VARIABLE) or os.fsdecode(preparation.cache_dir)
    try:
        return None if given in ("", OFF) else CacheDir(Path(given).expanduser().absolute())
    except RuntimeError:
        log.warning("not sharing caches: %s is in a home folder that is not known; give its path", given)
        return None


def follow(preparation: pb.Preparation) -> None:
    """Compile caches hold code, so another user's folder is used only where the engine is told to."""
    folder = locate(preparation)
    with suppress(OSError):
        if folder and (os.environ.get(CACHE_DIR_VARIABLE) or folder.path.stat().st_uid == os.geteuid()):
            point_at(folder)


def point_at(folder: CacheDir) -> None:
    """Send this process's compilers, and its children's, there. A folder that the user has chosen stays."""
    unset = [variable for variable in _FOLDERS if _is_unset(variable)]
    if not unset:
        return
    base = folder.compiled / software_key()
    if not (os.access(base, os.W_OK | os.X_OK) or _make(base, folder)):
        is_bare = os.access(folder.path, os.W_OK | os.X_OK) and not os.path.lexists(folder.compiled)
        cause = "no keeper has made" if is_bare else "this user cannot write to"
        log.warning("not sharing compile caches: %s %s", cause, folder.compiled if is_bare else base)
        return
    for variable in unset:
        os.environ[variable] = f"{base}/{_FOLDERS[variable]}"
    if _FLASHINFER in unset and "flashinfer" in sys.modules:
        from weightcache.tuning import flashinfer

        flashinfer.move_workspace(Path(os.environ[_FLASHINFER]))


def _make(base: Path, folder: CacheDir) -> bool:
    with suppress(OSError):
        base.mkdir(parents=_is_ours_alone(folder.path), exist_ok=True)
    return os.access(base, os.W_OK | os.X_OK)


def _is_ours_alone(path: Path) -> bool:
    """Elsewhere `compiled` is for the keeper to make: one of ours would lock it out."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return True
    return found.st_uid == os.geteuid() and not found.st_mode & stat.S_IWOTH


def _is_unset(variable: str) -> bool:
    """Importing torch's compiler, as transformers does, writes Inductor's default into the environment."""
    value = os.environ.get(variable)
    return not value or (variable == _INDUCTOR and os.path.basename(value).startswith("torchinductor_"))
