"""Lays a store's model out as a folder in the shared caches.

The folder has copies of the small files, so that an engine finds its config and tokenizer with no key to
the store. The weights are links into the downloads, which only the keeper needs.
"""

import fcntl
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from weightcache.checkpoint.files import entry_among, read_index
from weightcache.errors import ModelNotFoundError, explained_by
from weightcache.files import write_if_changed
from weightcache.protocol.sockets import DOWNLOAD_DIR_VARIABLE, STORE_COPY_PREFIX
from weightcache.tuning.caches import key_of
from weightcache_daemon.builder.sources.stores.bucket import Bucket, Object
from weightcache_daemon.builder.sources.stores.download import Download
from weightcache_daemon.builder.sources.stores.failures import explain
from weightcache_daemon.settings import Settings

# The folders are those of sentence-transformers' modules and of chat templates.
_COMPANION = re.compile(r"(\d+_\w+/|additional_chat_templates/)[^/]+|[^./][^/]*(?<!\.safetensors)(?<!\.bin)")
_MAX_COMPANION_BYTES = 64 << 20
# vLLM would leave out such a layer in silence if its file were missing.
_DENSE = re.compile(r"\d+_Dense/")
_LOCK = ".lock"


def snapshot_of(settings: Settings, every_file: bool, caches: Path, tell: Callable[..., None]) -> Path:
    with explained_by(partial(explain, settings.model)):
        return _snapshot(settings, every_file, caches, tell)


def _snapshot(settings: Settings, every_file: bool, caches: Path, tell: Callable[..., None]) -> Path:
    bucket = Bucket(url := f"{settings.model.rstrip('/')}/{settings.subfolder}".rstrip("/"))
    if not (objects := bucket.objects()):
        raise ModelNotFoundError(f"the bucket has no object under {url}/; check the path")
    root = Path(os.environ.get(DOWNLOAD_DIR_VARIABLE) or caches / "downloads").expanduser().absolute()
    downloads = root / key_of(bucket.place)
    download = Download(bucket, downloads, tell)
    small = {
        name: each
        for name, each in objects.items()
        if _COMPANION.fullmatch(name) and (each.size <= _MAX_COMPANION_BYTES or _DENSE.match(name))
    }
    # Each version has its own, so that a keeper's files never change under it.
    own = sorted(each for name, each in objects.items() if name in small or "/" not in name)
    key = key_of([str(downloads), own, settings.variant, every_file, os.geteuid()])
    folder = caches / f"{STORE_COPY_PREFIX}{key}"
    with _locked(downloads), _locked(folder):
        current = {each.version for each in objects.values()}
        for path in downloads.glob("[0-9a-f]*"):
            if path.stem not in current:
                path.unlink()
        download.fetch(small.values())
        for name, each in small.items():
            write_if_changed(folder / name, download.path_of(each).read_bytes())
        weights = {
            name: objects[name] for name in _weights(url, folder, objects, settings.variant, every_file)
        }
        download.fetch(weights.values())
        for name, each in weights.items():
            if not os.path.lexists(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(download.path_of(each))
    return folder / next(iter(objects)) if bucket.is_one_file else folder


def _weights(
    url: str, folder: Path, objects: Mapping[str, Object], variant: str, every_file: bool
) -> set[str]:
    """A bucket often holds a second format, or an optimizer's state, that no load would read."""
    names = [name for name in objects if "/" not in name and not name.startswith(".")]
    chosen = {name for name in names if name.endswith(".safetensors")}
    if entry := entry_among(folder, names, variant, pickles=not every_file):
        listed = read_index(folder, entry).values() if entry.endswith(".json") else [entry]
        chosen = {*listed, *(chosen if every_file else ())}
    elif variant or not chosen:
        kind = f"weights of the variant {variant!r}" if variant else ".safetensors file"
        raise ModelNotFoundError(f"{url} has no {kind}; give the folder that holds the weights")
    if absent := chosen - objects.keys():
        raise ModelNotFoundError(f"{url}/{min(absent)} is missing, and the model lists it; upload it")
    return chosen


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Replicas share a claim, and those of one node share the caches."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
