"""Engines: each turns a checkpoint into the tensors that its users expect."""

from importlib import import_module
from importlib.util import find_spec

from weightcache.checkpoints.files import CONFIG_FILE, Files
from weightcache.errors import SettingsError
from weightcache_daemon.engines.base import Job, Weights

NAMES = ("safetensors", "transformers")


def default_for(files: Files, trust_remote_code: bool) -> str:
    config = files.json(CONFIG_FILE)
    if config and find_spec("transformers"):
        model_type = config.get("model_type")
        is_known = isinstance(model_type, str) and model_type in import_module("transformers").CONFIG_MAPPING
        if is_known or (trust_remote_code and config.get("auto_map")):
            return "transformers"
    return "safetensors"


def load(job: Job) -> Weights:
    name = job.config.engine
    try:
        module = import_module(f"{__name__}.{name if name in NAMES else 'custom'}")
    except ModuleNotFoundError as error:
        raise SettingsError(f"the {name} engine needs the package {error.name}; install it") from None
    weights: Weights = module.load(job)
    return weights
