"""What the Hugging Face hub, and its cache on this machine, say about a model. Fetches no weights."""

import fnmatch
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from weightcache.checkpoint.files import (
    ADAPTER_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    Files,
    named_by_config,
    read_json,
    reading,
    select,
    usual_names,
)
from weightcache.errors import WeightCacheError
from weightcache.protocol.fingerprint import COMMIT, HUB_NAME

log = logging.getLogger("weightcache")

_ANSWER_SECONDS = 3


@dataclass(frozen=True)
class Lookup:
    """The arguments of a load that say which of a model's files it reads, and where it finds them."""

    subfolder: str = ""
    variant: str = ""
    # None takes either format.
    pickled: bool | None = None
    # Any of `cache_dir`, `local_files_only` and `token`.
    access: Mapping[str, Any] = field(default_factory=dict)
    # The engine's own choice among a folder's files, or None where it finds no weights.
    choose: Callable[[Path], Files | None] | None = None

    @property
    def is_offline(self) -> bool:
        with suppress(ImportError):
            from huggingface_hub import constants

            return bool(constants.HF_HUB_OFFLINE or self.access.get("local_files_only"))
        return True

    def path_of(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder, file))


@dataclass(frozen=True)
class Offered:
    # In the hub cache. It has the configs.
    folder: Path
    # Sorted.
    checksums: list[str]


def snapshot_in(path: Path) -> Path:
    """For a `models--org--name` folder of a hub cache, its main snapshot. Any other path stands."""
    main = path / "refs" / "main"
    with reading(path):
        if not (path / "snapshots").is_dir():
            return path
        if main.is_file():
            return path / "snapshots" / main.read_text(errors="replace").strip()
        snapshots = list((path / "snapshots").iterdir())
    return snapshots[0] if len(snapshots) == 1 else path


def downloaded(name: str, revision: str | None, lookup: Lookup, every_file: bool = False) -> Files | None:
    """The model in this machine's hub cache, if that has its weights."""
    with suppress(WeightCacheError):
        if folder := cached_folder(name, revision, lookup):
            return lookup.choose(folder) if lookup.choose else select(folder, every_file, lookup.variant)
    return None


def cached_folder(name: str, revision: str | None, lookup: Lookup) -> Path | None:
    """The one in this machine's hub cache that has the model's config."""
    try:
        from huggingface_hub import try_to_load_from_cache

        cache_dir = lookup.access.get("cache_dir")
        config = try_to_load_from_cache(name, lookup.path_of(CONFIG_FILE), cache_dir, revision)
    except (ImportError, OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def commit_of(name: str, revision: str | None, lookup: Lookup) -> str | None:
    """What a load would take now: the hub's word, or else that of this machine's hub cache."""
    if not HUB_NAME.fullmatch(name):
        return None
    if revision and COMMIT.fullmatch(revision):
        return revision
    if not lookup.is_offline:
        with _out_of_reach(name):
            return str(_info(name, revision, lookup).sha)
    folder = cached_folder(name, revision, lookup)
    return folder.parts[-1 - len(Path(lookup.subfolder).parts)] if folder else None


def ask(name: str, commit: str, lookup: Lookup, patterns: Sequence[str]) -> Offered | None:
    """None if the hub is out of reach, or has no such weights. `patterns` are of more files to check."""
    if not lookup.is_offline:
        with _out_of_reach(name):
            return _ask(name, commit, lookup, patterns)
    return None


def fetch_settings(name: str, commit: str, lookup: Lookup) -> None:
    """A hub cache has only the files that some load has asked for."""
    if not lookup.is_offline:
        with _out_of_reach(name):
            _with_settings(name, commit, lookup)


@contextmanager
def _out_of_reach(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base across its versions
        log.info("the hub does not say what %s holds: %s", name, error)


def _ask(name: str, commit: str, lookup: Lookup, patterns: Sequence[str]) -> Offered | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def checksum(file: str) -> str:
        url, token = hf_hub_url(name, lookup.path_of(file), revision=commit), lookup.access.get("token")
        return str(get_hf_file_metadata(url, token=token, timeout=_ANSWER_SECONDS).etag)

    listed, fetch = _with_settings(name, commit, lookup), partial(_fetch, name, commit, lookup)
    config = fetch(CONFIG_FILE)
    others = [file for pattern in patterns for file in fnmatch.filter(listed, pattern) if "/" not in file]
    entries = named_by_config(read_json(config), Path(name)) or usual_names(lookup.variant, lookup.pickled)
    for entry in filter(listed.__contains__, entries):
        files = read_json(fetch(entry))["weight_map"].values() if entry.endswith(".json") else [entry]
        return Offered(config.parent, sorted(map(checksum, {*files, *others})))
    return None


def _with_settings(name: str, commit: str, lookup: Lookup) -> set[str]:
    """The names of the model's files, once those that are settings have been fetched."""
    prefix = f"{lookup.subfolder}/" if lookup.subfolder else ""
    paths = (each.rfilename for each in _info(name, commit, lookup).siblings)
    listed = {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}
    for file in listed & {GENERATION_FILE, ADAPTER_FILE}:
        _fetch(name, commit, lookup, file)
    return listed


def _fetch(name: str, commit: str, lookup: Lookup, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, lookup.path_of(file), revision=commit, **lookup.access))


def _info(name: str, revision: str | None, lookup: Lookup) -> Any:
    from huggingface_hub import model_info

    return model_info(name, revision=revision, timeout=_ANSWER_SECONDS, token=lookup.access.get("token"))
