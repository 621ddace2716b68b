"""Decides which files make up a checkpoint, and checks that they are whole."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import stamp
from weightcache_daemon.errors import InvalidModelError, ModelNotFoundError
from weightcache_daemon.sources.header import StoredTensor, read_header

CONFIG_FILE = "config.json"
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    # None for a single file, and for a folder without one.
    config: Path | None
    tensors: tuple[StoredTensor, ...]
    stamps: tuple[pb.FileStamp, ...]

    def check_unchanged(self) -> None:
        """Call after reading: a file that was replaced meanwhile may have given a mix of two models."""
        for before in self.stamps:
            if stamp(self.folder, before.name) != before:
                raise InvalidModelError(f"{self.folder / before.name} changed while it was read; try again")


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        return _read_folder(path) if path.is_dir() else _read(path.parent, [path.name], None)
    except FileNotFoundError as error:
        raise InvalidModelError(f"{error.filename} is missing; download or copy the model again") from None
    except OSError as error:
        raise InvalidModelError(
            f"cannot read {error.filename or path}: {error.strerror}; check the file and its permissions"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and with UTF-16
    except ValueError as error:
        raise InvalidModelError(f"{path} is not valid JSON ({error}); mend it or copy it again") from None
    if not isinstance(found, dict):
        raise InvalidModelError(f"{path} is not a JSON object; mend it or copy it again")
    return found


def _read_folder(folder: Path) -> Checkpoint:
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    config = folder / CONFIG_FILE if CONFIG_FILE in names else None
    # The same order of preference as transformers has.
    if _SINGLE_FILE in names:
        return _read(folder, [_SINGLE_FILE], config)
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if _INDEX_FILE in indexes or len(indexes) == 1:
        return _read_indexed(folder / (_INDEX_FILE if _INDEX_FILE in indexes else indexes[0]), config)
    if files := [name for name in names if name.endswith(".safetensors")]:
        return _read(folder, _with_all_shards(files), config)
    if any(name.endswith(_PICKLE_SUFFIXES) for name in names):
        raise InvalidModelError(
            f"{folder} has only pickled weights, which can run code; convert to safetensors"
        )
    raise ModelNotFoundError(f"{folder} has no .safetensors file; give the folder that holds the weights")


def _read_indexed(index: Path, config: Path | None) -> Checkpoint:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise InvalidModelError(f"{index} has no weight_map of file names; download or copy it again")
    checkpoint = _read(index.parent, sorted(set(files.values())), config)
    if absent := files.keys() - {tensor.name for tensor in checkpoint.tensors}:
        name = min(absent)
        raise InvalidModelError(f"{index.parent / files[name]} lacks {name!r}, which {index.name} lists")
    return checkpoint


def _with_all_shards(files: list[str]) -> list[str]:
    """Add the shard before and after each one, so that a hole in the numbering shows as missing."""
    names = set(files)
    for shard in filter(None, map(_SHARD.fullmatch, files)):
        number, width = int(shard["number"]), len(shard["number"])
        counts_from_zero = f"{shard['stem']}-{0:0{width}}-of-{shard['total']}.safetensors" in files
        last = int(shard["total"]) - counts_from_zero
        for neighbour in (number - 1, number + 1):
            if 1 <= neighbour <= last:
                names.add(f"{shard['stem']}-{neighbour:0{width}}-of-{shard['total']}.safetensors")
    return sorted(names)


def _read(folder: Path, files: list[str], config: Path | None) -> Checkpoint:
    stamps = tuple(stamp(folder, name) for name in [*files, *([config.name] if config else [])])
    tensors: dict[str, StoredTensor] = {}
    for name in files:
        for tensor in read_header(folder / name):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise InvalidModelError(
                    f"{first.path} and {name} both hold {tensor.name!r}; give the one file to serve"
                )
    if not tensors:
        raise InvalidModelError(f"the checkpoint in {folder} holds no tensors; check the path")
    return Checkpoint(folder, config, tuple(tensors.values()), stamps)
