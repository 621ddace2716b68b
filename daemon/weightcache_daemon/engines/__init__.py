"""Engines: each turns a checkpoint into the tensors that its users expect."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from weightcache.errors import SettingsError
from weightcache_daemon.engines.base import Weights
from weightcache_daemon.sources.checkpoint import Checkpoint, read_json

NAMES = ("safetensors", "transformers")


def default_for(checkpoint: Checkpoint) -> str:
    if checkpoint.config and find_spec("transformers"):
        model_type = read_json(checkpoint.config).get("model_type")
        if isinstance(model_type, str) and model_type in import_module("transformers").CONFIG_MAPPING:
            return "transformers"
    return "safetensors"


def version(name: str) -> str:
    return str(_module(name).VERSION)


def load(name: str, checkpoint: Checkpoint) -> Weights:
    weights: Weights = _module(name).load(checkpoint)
    return weights


def _module(name: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        raise SettingsError(f"the {name} engine needs the package {error.name}; install it") from None
