"""Notices that a checkpoint has changed, without reading its weights."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from weightcache.checkpoints.files import CONFIG_FILE, GENERATION_FILE, INDEX_SUFFIX, select
from weightcache.checkpoints.stamps import Stamp
from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb

_WATCHED_NAMES = (CONFIG_FILE, GENERATION_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")


def survey(path: Path, known: Iterable[str]) -> list[pb.FileStamp]:
    """Stamp each file that a load of `path` could use, and those of the `known` ones that exist."""
    names, folder = {*_WATCHED_NAMES, *known}, path
    try:
        listed = [name for name in os.listdir(path) if not name.startswith(".")]
        names |= {name for name in listed if name.endswith((".safetensors", INDEX_SUFFIX))}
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
    """The name of one that is new or different, or whose deletion has uncovered other weights."""
    path, before = Path(os.fsdecode(source.path)), {os.fsdecode(file.name): file for file in source.files}
    now = {os.fsdecode(file.name): file for file in survey(path, before)}
    if changed := [name for name, file in now.items() if before.get(name) != file]:
        return changed[0]
    if gone := before.keys() - now.keys():
        with contextlib.suppress(WeightCacheError):  # nothing whole is left, so nothing contradicts the cache
            return min(gone) if select(path, source.every_file).weights_stamp != source.stamp else None
    return None
