"""Every engine, by its name in a spec or in `--engine`. Importing this module imports none of them."""

from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from weightcache.checkpoint.files import CONFIG_FILE, Files
from weightcache.engines.base import ServerEngine
from weightcache.engines.sglang.server import Sglang
from weightcache.engines.stored.job import Job, Weights
from weightcache.engines.transformers import outline as transformers
from weightcache.engines.vllm.server import Vllm
from weightcache.errors import SettingsError

AUTO = "auto"
# This one serves the tensors as the checkpoint has them.
AS_STORED = "safetensors"
# A builder calls the `load` in each of these folders.
LOADERS = (AS_STORED, transformers.NAME)
# A builder starts each of these as a user would.
SERVERS: dict[str, ServerEngine] = {"vllm": Vllm(), "vllm-plugin": Vllm(), "sglang": Sglang()}
# One for each server, by its own name.
DIALECTS = {each.dialect.name: each.dialect for each in SERVERS.values()}
TITLES = [each.title for each in DIALECTS.values()]
NAMES = (AUTO, *LOADERS, *SERVERS)
# By engine, the package whose version an attach must share with the keeper.
PACKAGES = {transformers.NAME: transformers.NAME} | {
    name: each.dialect.name for name, each in SERVERS.items()
}
# The `code_digest` of these engines is that of the Python files in a model's folder.
RUN_MODEL_CODE = (transformers.NAME,)
# What `weightcache run` imports for a script, by the package that must be installed.
SCRIPT_PRELOADS = {transformers.NAME: transformers.PRELOADS}


def shares_across_releases(engine: str, transport: str) -> bool:
    """Nothing would stop an untried release from writing to `ipc` memory."""
    return engine in SERVERS and SERVERS[engine].dialect.shares_across_releases and transport != "ipc"


def default_for(files: Files, trust_remote_code: bool) -> str:
    config = files.json(CONFIG_FILE)
    if config and find_spec("transformers"):
        model_type = config.get("model_type")
        is_known = isinstance(model_type, str) and model_type in import_module("transformers").CONFIG_MAPPING
        if is_known or (trust_remote_code and config.get("auto_map")):
            return transformers.NAME
    return AS_STORED


def likely_default_for(config: Mapping[str, Any], trust_remote_code: bool) -> str:
    """Asking transformers which models it knows would import torch."""
    is_a_model = config.get("model_type") or (trust_remote_code and config.get("auto_map"))
    return transformers.NAME if is_a_model else AS_STORED


def check_config(engine: str, model: str, config: Mapping[str, Any]) -> None:
    """Raises where the config alone shows that the engine cannot load the model."""
    if engine == transformers.NAME:
        transformers.check_config(model, config)


def distributions_of(engine: str) -> list[str]:
    """Those whose versions bear on the tensors that it loads."""
    if engine == AS_STORED:
        return []
    # Other builds of a server have other names.
    own = metadata.packages_distributions().get(engine, ()) if engine in SERVERS else ()
    return ["torch", transformers.NAME, *own]


def load(job: Job) -> Weights:
    """Any name that is not a loader's names a function of the user's."""
    engine = job.choices.engine
    try:
        module = import_module(f"{__package__}.{engine if engine in LOADERS else 'custom'}.load")
    except ModuleNotFoundError as error:
        raise SettingsError(f"the {engine} engine needs the package {error.name}; install it") from None
    weights: Weights = module.load(job)
    return weights
