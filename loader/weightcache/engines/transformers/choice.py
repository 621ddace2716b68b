"""Asks transformers which of a folder's files it would load."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from weightcache.checkpoint.files import (
    CONFIG_FILE,
    GENERATION_FILE,
    MAX_JSON_BYTES,
    Files,
    files_of,
    read_json,
    reading,
)
from weightcache.checkpoint.header import read_header
from weightcache.memory.slots import dtype_name


def chosen_files(folder: Path, variant: str, pickled: bool | None = None) -> Files | None:
    """None where it finds no weights that it can read."""
    if not (found := _resolve(folder, variant, pickled)):
        return None
    paths, index = found
    return files_of(folder, (os.path.relpath(path, folder) for path in paths), index.get("weight_map", {}))


def stored_dtype(files: Files, variant: str) -> str:
    """What a load takes where the config names none."""
    _, index = _resolve(files.folder, variant, files.are_pickled) or ((), {})
    if "dtype" in index:
        return dtype_name(index["dtype"])
    path = files.folder / next(iter(files.weights))
    with reading(path):
        if files.are_pickled:
            first = modeling_utils.load_state_dict(path, "meta")
        else:
            by_name = sorted(read_header(path), key=lambda each: each.name)
            first = {each.name: torch.empty(0, dtype=getattr(torch, each.dtype)) for each in by_name}
    return dtype_name(modeling_utils.get_state_dict_dtype(first))


def generation_settings(folder: Path) -> dict[str, Any] | None:
    """None where a load cannot read the file, and so goes by the model's config."""
    path = folder / GENERATION_FILE
    try:
        if path.stat().st_size <= MAX_JSON_BYTES:
            with suppress(RecursionError):  # what is over a limit is refused below
                json.loads(path.read_text("utf-8"))
    except (OSError, ValueError):
        return None
    return read_json(path)


def _resolve(folder: Path, variant: str, pickled: bool | None) -> tuple[list[str], dict[str, Any]] | None:
    if not folder.is_dir():  # it would be taken for a hub name
        return None
    config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
    try:
        paths, index = modeling_utils._get_resolved_checkpoint_files(
            pretrained_model_name_or_path=folder,
            variant=variant or None,
            gguf_file=None,
            use_safetensors=None if pickled is None else not pickled,
            user_agent=None,
            is_remote_code=False,
            transformers_explicit_filename=config.get("transformers_weights"),
            download_kwargs={},
        )
    except (OSError, ValueError, KeyError):  # the last two are for an index that it cannot read
        return None
    kind = str(config.get("model_type"))
    config_class = transformers.CONFIG_MAPPING[kind] if kind in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    extra = (folder / name for name in getattr(config_class, "extra_files", ()))
    return [*(paths or ()), *map(str, filter(Path.exists, extra))], index or {}
