"""Every engine, by its name in a spec or in `--engine`. Importing this module imports none of them."""

from importlib import import_module
from importlib.util import find_spec

from weightcache.checkpoint.files import CONFIG_FILE, Files
from weightcache.engines.base import ServerEngine
from weightcache.engines.sglang.server import Sglang
from weightcache.engines.stored.job import Job, Weights
from weightcache.engines.vllm.server import Vllm
from weightcache.errors import SettingsError

AUTO = "auto"
# A builder calls the `load` in each of these folders.
LOADERS = ("safetensors", "transformers")
# A builder starts each of these as a user would.
SERVERS: dict[str, ServerEngine] = {"vllm": Vllm(), "vllm-plugin": Vllm(), "sglang": Sglang()}
NAMES = (AUTO, *LOADERS, *SERVERS)


def default_for(files: Files, trust_remote_code: bool) -> str:
    config = files.json(CONFIG_FILE)
    if config and find_spec("transformers"):
        model_type = config.get("model_type")
        is_known = isinstance(model_type, str) and model_type in import_module("transformers").CONFIG_MAPPING
        if is_known or (trust_remote_code and config.get("auto_map")):
            return "transformers"
    return "safetensors"


def load(job: Job) -> Weights:
    """Any name that is not a loader's names a function of the user's."""
    try:
        module = import_module(f"{__package__}.{job.engine if job.engine in LOADERS else 'custom'}.load")
    except ModuleNotFoundError as error:
        raise SettingsError(f"the {job.engine} engine needs the package {error.name}; install it") from None
    weights: Weights = module.load(job)
    return weights
