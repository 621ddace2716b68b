"""Notices that a checkpoint has changed, without reading its weights."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from weightcache.checkpoint.files import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_SUFFIX,
    SHARD,
    select,
    usual_names,
)
from weightcache.checkpoint.stamps import Stamp
from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb

_WATCHED_NAMES = (CONFIG_FILE, GENERATION_FILE)
# Shards that are left as they were for this long, beside new ones, are meant to stay.
QUIET_SECONDS = 30


def survey(path: Path, known: Iterable[str]) -> list[pb.FileStamp]:
    """Stamp each file that a load of `path` could use, and those of the `known` ones that exist."""
    folder = path if path.is_dir() else path.parent
    return [
        pb.FileStamp(
            name=os.fsencode(name), target=os.fsencode(os.path.realpath(folder / name)), **stamp._asdict()
        )
        for name, stamp in _stamps(path, known).items()
    ]


def changed_file(source: pb.Source) -> str | None:
    """The name of one that is new or different, or that has gone in favour of other weights."""
    path, before = _recorded(source)
    now = _stamps(path, [*before, *usual_names(source.variant)])
    if changed := [name for name, stamp in now.items() if before.get(name) != stamp]:
        return changed[0]
    if not (gone := before.keys() - now.keys()):
        return None
    folder = path.parent if before.keys() == {path.name} else path
    for file in source.files:
        if file.target and _dangles_elsewhere(folder / (name := os.fsdecode(file.name)), file.target):
            return name
    with contextlib.suppress(WeightCacheError):  # nothing whole is left, so nothing contradicts the cache
        left = select(path, source.every_file, source.variant)
        return min(gone) if left.weights_stamp != source.stamp else None
    return None


def is_being_copied(source: pb.Source) -> bool:
    """Whether only some shards of a set have been replaced, and weights are still arriving."""
    path, before = _recorded(source)
    are_old: dict[object, set[bool]] = defaultdict(set)
    for name, stamp in _stamps(path, before).items():
        if shard := SHARD.fullmatch(name):
            was = before.get(name)  # a chmod moves only `changed_ns`
            are_old[shard.group("stem", "total")].add(
                bool(was and was._replace(changed_ns=stamp.changed_ns) == stamp)
            )
    if {True, False} not in are_old.values():
        return False
    # Tools such as rsync write the next shard under a longer name.
    arriving = _stamps(path, (each.name for kind in ("*.safetensors*", "*.bin*") for each in path.glob(kind)))
    return any(abs(time.time() - each.changed_ns / 1e9) < QUIET_SECONDS for each in arriving.values())


def _recorded(source: pb.Source) -> tuple[Path, dict[str, Stamp]]:
    stamps = {
        os.fsdecode(at.name): Stamp(*(getattr(at, name) for name in Stamp._fields)) for at in source.files
    }
    return Path(os.fsdecode(source.path)), stamps


def _stamps(path: Path, known: Iterable[str]) -> dict[str, Stamp]:
    names, folder = {*_WATCHED_NAMES, *known}, path
    try:
        listed = [name for name in os.listdir(path) if not name.startswith(".")]
        names |= {name for name in listed if name.endswith((".safetensors", INDEX_SUFFIX))}
    except NotADirectoryError:
        names, folder = {path.name}, path.parent
    except OSError:
        pass
    found = {}
    for name in sorted(names):
        with contextlib.suppress(OSError):
            found[name] = Stamp.of(folder / name)
    return found


def _dangles_elsewhere(file: Path, target: bytes) -> bool:
    """A link to a version that has not come yet, and not one whose files have merely been deleted."""
    dangles = any(os.path.islink(each) and not os.path.exists(each) for each in (file, *file.parents))
    return dangles and os.fsencode(os.path.realpath(file)) != target
