"""What the Hugging Face hub, and its cache on this machine, say about a model. Fetches no weights."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightcache.checkpoints.files import (
    CONFIG_FILE,
    INDEX_FILE,
    INDEX_SUFFIX,
    SINGLE_FILE,
    named_by_config,
    read_json,
    reading,
    select,
)
from weightcache.errors import WeightCacheError

log = logging.getLogger("weightcache")

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_ANSWER_SECONDS = 5


@dataclass(frozen=True)
class Offered:
    commit: str
    config: dict[str, Any]
    # Of the weight files, sorted.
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


def downloaded(name: str, revision: str | None) -> Path | None:
    """The model's snapshot in this machine's hub cache, if that has its weights."""
    try:
        return select(snapshot).folder if (snapshot := _local_snapshot(name, revision)) else None
    except (ValueError, WeightCacheError):
        return None


def moved_from(commit: str, name: str, revision: str | None) -> str | None:
    """The other commit that a load here would take. The hub is asked only if this machine knows of one."""
    if not (snapshot := _local_snapshot(name, revision)) or snapshot.name == commit:
        return None
    current = offered.commit if (offered := ask(name, revision)) else snapshot.name
    return None if current == commit else current


def _local_snapshot(name: str, revision: str | None) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    except (ImportError, OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def ask(name: str, revision: str | None) -> Offered | None:
    """None if the hub is out of reach, or has no such model."""
    try:
        return _ask(name, revision) if NAME.fullmatch(name) else None
    except Exception as error:  # the client's errors share no base across its versions
        log.info("the hub does not say what %s holds: %s", name, error)
        return None


def _ask(name: str, revision: str | None) -> Offered:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    def metadata(file: str, revision: str | None) -> Any:
        return get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=_ANSWER_SECONDS)

    commit = metadata(CONFIG_FILE, revision).commit_hash

    def fetch(file: str) -> dict[str, Any]:
        return read_json(Path(hf_hub_download(name, file, revision=commit)))

    def checksums(file: str) -> list[str]:
        files = set(fetch(file)["weight_map"].values()) if file.endswith(INDEX_SUFFIX) else [file]
        return sorted(metadata(each, commit).etag for each in files)

    config = fetch(CONFIG_FILE)
    if named := named_by_config(config, Path(name)):
        return Offered(commit, config, checksums(*named))
    try:
        return Offered(commit, config, checksums(SINGLE_FILE))
    except EntryNotFoundError:
        return Offered(commit, config, checksums(INDEX_FILE))
