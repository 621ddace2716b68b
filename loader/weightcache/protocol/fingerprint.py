"""Decides whether the cached weights are the ones that an engine asks for."""

import os
from dataclasses import dataclass
from pathlib import Path

from weightcache.protocol import messages as pb

HUB_SCHEME = "hf://"


@dataclass(frozen=True)
class Wanted:
    """What an engine asks for. None accepts whatever is cached."""

    engine: str
    engine_version: str
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None


def split_hub_name(model: str) -> tuple[str, str | None]:
    """The repository and the revision in `[hf://]NAME[@REVISION]`."""
    name, _, revision = model.removeprefix(HUB_SCHEME).partition("@")
    return name, revision or None


def stamp(folder: Path, name: str) -> pb.FileStamp:
    """Identifies a file without reading it, wherever its volume is mounted."""
    found = (folder / name).stat()
    return pb.FileStamp(name=name, size=found.st_size, modified_ns=found.st_mtime_ns, inode=found.st_ino)


def differences(wanted: Wanted, cached: pb.Fingerprint) -> list[str]:
    """One phrase for each field that differs, with both values."""
    found = _model_differences(wanted.model, cached) if wanted.model is not None else []
    revisions = cached.revisions[:] or ["main"]  # a folder has only that one
    fields = [("engine", wanted.engine, [cached.engine]), ("revision", wanted.revision, revisions)]
    if wanted.engine == cached.engine:
        fields += [
            ("engine version", wanted.engine_version, [cached.engine_version]),
            ("dtype", wanted.dtype, [cached.dtype]),
        ]
    for field, value, accepted in fields:
        if value is not None and value not in accepted:
            found.append(_phrase(field, value, accepted))
    return found


def _model_differences(model: str, cached: pb.Fingerprint) -> list[str]:
    if os.path.isdir(model):
        return [
            f"model: wanted {model}, whose {file.name} is not the file that was cached from {cached.names[0]}"
            for file in cached.files
            if not _is_same_file(Path(model), file)
        ][:1]
    if model in cached.names:
        return []
    name, revision = split_hub_name(model)
    if name not in cached.names:
        return [_phrase("model", model, cached.names[:1])]
    if revision is not None and revision not in cached.revisions:
        return [_phrase("revision", revision, cached.revisions[:])]
    return []


def _is_same_file(folder: Path, file: pb.FileStamp) -> bool:
    try:
        return stamp(folder, file.name) == file
    except OSError:
        return False


def _phrase(field: str, wanted: str, cached: list[str]) -> str:
    return f"{field}: wanted {wanted}, cached {' = '.join(cached) or 'none'}"
