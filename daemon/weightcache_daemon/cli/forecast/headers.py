"""Reads a model's headers, on this machine or from the hub. Never reads or fetches its weights."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightcache.checkpoint import hub
from weightcache.checkpoint.checkpoint import open_checkpoint
from weightcache.checkpoint.files import (
    CONFIG_FILE,
    Files,
    entry_by_config,
    local_path,
    no_variant,
    read_json,
    select,
)
from weightcache.checkpoint.header import DTYPES
from weightcache.errors import InvalidModelError, ModelNotFoundError, SettingsError, explained_by
from weightcache.protocol.fingerprint import STORE_SCHEMES, split_hub_name
from weightcache_daemon.builder.sources.locate import check_hub_name, explain_hub_error
from weightcache_daemon.cli.forecast.sizes import Headers, Tensor
from weightcache_daemon.settings import Settings

_REQUESTS_AT_ONCE = 8


def read_headers(settings: Settings) -> Headers:
    model, lookup = settings.model, hub.Lookup(settings.subfolder, settings.variant)
    if model.startswith(STORE_SCHEMES):
        raise SettingsError(f"`plan` reads no store; give it a copy of {model}, or its hub name")
    path = local_path(model)
    if model and os.path.exists(path):
        return _from_disk(select(hub.snapshot_in(path) / lookup.subfolder, variant=lookup.variant))
    check_hub_name(model)
    files = hub.downloaded(*split_hub_name(model), lookup)
    if files:
        return _from_disk(files)
    # A folder of its own, so that no snapshot without weights is left in the user's hub cache.
    with explained_by(partial(explain_hub_error, model)), TemporaryDirectory(prefix="weightcache") as scratch:
        return _from_hub(model, lookup, scratch)


def _from_disk(files: Files) -> Headers:
    if files.are_pickled:
        raise InvalidModelError(
            f"{files.folder} has pickled weights, with no header to plan by; serve it to see its size"
        )
    stored = open_checkpoint(files).tensors
    tensors = tuple(Tensor(each.name, each.dtype, len(each.shape), each.size) for each in stored)
    return Headers(tensors, files.json(CONFIG_FILE) or {})


def _from_hub(model: str, lookup: hub.Lookup, scratch: str) -> Headers:
    from huggingface_hub import HfApi
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    api, (name, revision) = HfApi(), split_hub_name(model)
    info = api.model_info(name, revision=revision)
    paths = (Path(each.rfilename) for each in info.siblings or ())
    offered = sorted(path.name for path in paths if path.parent == Path(lookup.subfolder))

    def fetch_json(file: str) -> dict[str, Any]:
        fetched = api.hf_hub_download(name, lookup.path_of(file), revision=info.sha, cache_dir=scratch)
        return read_json(Path(fetched))

    def fetch_header(file: str) -> list[Tensor]:
        found = api.parse_safetensors_file_metadata(name, lookup.path_of(file), revision=info.sha).tensors
        return [
            Tensor(key, DTYPES.get(each.dtype, each.dtype), len(each.shape), end - start)
            for key, each in found.items()
            for start, end in [each.data_offsets]
        ]

    config = fetch_json(CONFIG_FILE) if CONFIG_FILE in offered else {}
    entry = entry_by_config(config, Path(name), offered, lookup.variant, pickles=False)
    if lookup.variant and not entry:
        raise no_variant(Path(name, lookup.subfolder), lookup.variant)
    listed = fetch_json(entry)["weight_map"] if entry and entry.endswith(".json") else {}
    files = sorted(set(listed.values())) or ([entry] if entry else _unlisted(offered))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        headers = pool.map(fetch_header, files)
        tensors = [tensor for header in headers for tensor in header]
    if not tensors:
        raise ModelNotFoundError(f"{model} has no .safetensors weights at its top level; check the name")
    latest = {tensor.name: tensor for tensor in tensors}
    if len(latest) < len(tensors) and not listed:
        raise InvalidModelError(f"{model} holds a tensor in two files; download the one to serve and give it")
    return Headers(tuple(latest.values()), config)


def _unlisted(offered: list[str]) -> list[str]:
    """Those that a keeper would read: some repositories hold the same weights twice."""
    files = [file for file in offered if file.endswith(".safetensors")]
    return [file for file in files if file.startswith("model-")] or files
