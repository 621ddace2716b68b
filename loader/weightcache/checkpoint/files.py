"""Decides which files make up a checkpoint. Opens none of the weights."""

import fnmatch
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from weightcache.checkpoint.stamps import Stamp, digest_of
from weightcache.errors import InvalidModelError, ModelNotFoundError

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 200_000_000  # an index of the most tensors that a checkpoint may have
MAX_JSON_DEPTH = 100
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
INDEX_SUFFIX = ".safetensors.index.json"
# For an engine that chooses its own files: Mistral's format, and the settings of some quantizations.
OTHER_FILES = (
    "*.safetensors",
    "params.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.(safetensors|bin)")


@dataclass(frozen=True)
class Files:
    folder: Path
    # By their paths within the folder.
    weights: Mapping[str, Stamp]
    # The config, the generation config and any code. A single file has none.
    companions: Mapping[str, Stamp] = field(default_factory=dict)
    # The file that an index gives for each tensor.
    listed: Mapping[str, str] = field(default_factory=dict)
    # For an engine that chooses its own files: all else that it could choose.
    others: Mapping[str, Stamp] = field(default_factory=dict)

    @property
    def stamp(self) -> str:
        return digest_of([*self.weights.values(), *self.companions.values(), *self.others.values()])

    @property
    def weights_stamp(self) -> str:
        return digest_of([*self.weights.values(), *self.others.values()])

    @property
    def are_pickled(self) -> bool:
        return all(name.endswith(".bin") for name in self.weights) and CONFIG_FILE in self.companions

    @property
    def code(self) -> list[str]:
        return [name for name in self.companions if name.endswith(".py")]

    def json(self, name: str) -> dict[str, Any] | None:
        return read_json(self.folder / name) if name in self.companions else None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except FileNotFoundError as error:
        missing = error.filename or path
        fault = f"links to {os.readlink(missing)}, which is" if os.path.islink(missing) else "is"
        raise InvalidModelError(f"{missing} {fault} missing; download or copy the model again") from None
    except OSError as error:
        raise InvalidModelError(
            f"cannot read {error.filename or path}: {error.strerror}; check the file and its permissions"
        ) from None


def local_path(model: str) -> Path:
    # Not resolved: a file in a hub cache is a link to a blob that has no useful name or neighbours.
    return Path(os.path.abspath(os.path.expanduser(model)))


def usual_names(variant: str = "", pickled: bool | None = None) -> list[str]:
    """Where the weights or their index may be, the most preferred first."""
    names = [*(SINGLE_FILE, INDEX_FILE) * (not pickled), *PICKLE_FILES * (pickled is not False)]
    return [f".{variant}.".join(name.rsplit(".", 1)) for name in names] if variant else names


def select(path: Path, every_file: bool = False, variant: str = "") -> Files:
    """What a keeper serves. It takes more layouts than any one engine does, and imports none."""
    with reading(path):
        if not path.is_dir():
            return Files(path.parent, _stamp_all(path.parent, [path.name]))
        names = _names_in(path)
        entry = entry_among(path, names, variant, pickles=not every_file)
        if variant and not entry:
            raise no_variant(path, variant)
        listed = read_index(path, entry) if entry and entry.endswith(".json") else {}
        weights = sorted(set(listed.values())) or ([entry] if entry else _unlisted(path, names))
        return files_of(path, weights, listed, every_file)


def entry_among(folder: Path, names: list[str], variant: str, pickles: bool) -> str | None:
    """The one file of weights, or their index."""
    config = read_json(folder / CONFIG_FILE) if CONFIG_FILE in names else {}
    return entry_by_config(config, folder, names, variant, pickles)


def entry_by_config(
    config: Mapping[str, Any], folder: Path, names: list[str], variant: str, pickles: bool
) -> str | None:
    """The same for a folder that need not be on this machine."""
    usual = usual_names(variant, None if pickles and config else False)
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX) and not variant]
    found = [*named_by_config(config, folder), *filter(names.__contains__, usual)]
    return found[0] if found else indexes[0] if len(indexes) == 1 else None


def files_of(
    folder: Path, weights: Iterable[str], listed: Mapping[str, str], every_file: bool = False
) -> Files:
    with reading(folder):
        names = _names_in(folder)
        companions = [name for name in names if name in (CONFIG_FILE, GENERATION_FILE)]
        companions += [name for name in names if name.endswith(".py") and (folder / name).is_file()]
        others = {name for pattern in OTHER_FILES if every_file for name in fnmatch.filter(names, pattern)}
        stamps = _stamp_all(folder, weights)
        rest = _stamp_all(folder, sorted(others.difference(stamps)))
        return Files(folder, stamps, _stamp_all(folder, companions), listed, rest)


def _names_in(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        if _stamp(path).size > MAX_JSON_BYTES:
            raise InvalidModelError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes; check the file")
        content = path.read_bytes()
    try:
        found = json.loads(content)  # from bytes, json copes with a BOM and with UTF-16
        _check_depth([found])
    except RecursionError:
        raise InvalidModelError(
            f"{path} is nested over the limit of {MAX_JSON_DEPTH} levels; mend it"
        ) from None
    except ValueError as error:
        raise InvalidModelError(f"{path} is not valid JSON ({error}); mend it or copy it again") from None
    if not isinstance(found, dict):
        raise InvalidModelError(f"{path} is not a JSON object; mend it or copy it again")
    return found


def _check_depth(level: list[Any]) -> None:
    for _ in range(MAX_JSON_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in _containers(level))
        level = list(chain.from_iterable(inner))
    if _containers(level):
        raise RecursionError


def _containers(values: list[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, dict | list)]


def _stamp(path: Path) -> Stamp:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise InvalidModelError(f"{path} is not a regular file; remove or replace it")
    return Stamp.of(path)


def _stamp_all(folder: Path, names: Iterable[str]) -> dict[str, Stamp]:
    return {name: _stamp(folder / name) for name in names}


def named_by_config(config: Mapping[str, Any], folder: Path) -> list[str]:
    if (named := config.get("transformers_weights")) is None:
        return []
    if not (isinstance(named, str) and named.endswith((".safetensors", INDEX_SUFFIX)) and is_within(named)):
        raise InvalidModelError(
            f"{folder / CONFIG_FILE} gives {named!r} as the weights, which is no safetensors file or index "
            "within its folder; mend it"
        )
    return [named]


def is_within(name: str) -> bool:
    return name.isprintable() and not os.path.isabs(name) and ".." not in Path(name).parts


def read_index(folder: Path, name: str) -> dict[str, str]:
    """Each tensor's file."""
    index = folder / name
    listed = read_json(index).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())):
        raise InvalidModelError(f"{index} has no weight_map of file names; download or copy it again")
    for file in set(listed.values()):
        if not is_within(file):
            raise InvalidModelError(f"{index} lists {file!r}, which is no file within its folder; mend it")
    return listed


def _unlisted(folder: Path, names: list[str]) -> list[str]:
    """Beside shards of the usual names, other files are strays."""
    files = [name for name in names if name.endswith(".safetensors")]
    usual = [shard[0] for shard in map(SHARD.fullmatch, files) if shard and shard["stem"] == "model"]
    if files:
        return _with_all_shards(usual or files)
    if pickles := [name for name in names if name.endswith(_PICKLE_SUFFIXES)]:
        raise only_pickles(folder, pickles[0])
    raise ModelNotFoundError(f"{folder} has no .safetensors file; give the folder that holds the weights")


def no_variant(folder: Path, variant: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"{folder} has no weights of the variant {variant!r}; check its name")


def only_pickles(folder: Path, name: str) -> InvalidModelError:
    return InvalidModelError(
        f"{folder} has only pickled weights ({name}), and only the transformers engine reads those, "
        f"as {PICKLE_FILES[0]} beside a {CONFIG_FILE}; convert them to safetensors"
    )


def _with_all_shards(files: list[str]) -> list[str]:
    """Add the shard before and after each one, so that a hole in the numbering shows as missing."""
    names = set(files)
    for shard in filter(None, map(SHARD.fullmatch, files)):
        number, width = int(shard["number"]), len(shard["number"])
        counts_from_zero = f"{shard['stem']}-{0:0{width}}-of-{shard['total']}.safetensors" in files
        last = int(shard["total"]) - counts_from_zero
        for neighbour in (number - 1, number + 1):
            if 1 <= neighbour <= last:
                names.add(f"{shard['stem']}-{neighbour:0{width}}-of-{shard['total']}.safetensors")
    return sorted(names)
