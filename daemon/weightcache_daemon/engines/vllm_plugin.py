"""The tensors of a vLLM model after its loading and post-processing, for `--load-format weightcache`."""

import json
import os
import traceback
from importlib.util import find_spec

import torch

from weightcache import devices
from weightcache.adapters import vllm
from weightcache.checkpoints.files import CONFIG_FILE
from weightcache.errors import InvalidModelError, SettingsError, WeightCacheError
from weightcache.protocol.command_lines.dialects import (
    DATA,
    LOAD_FORMAT,
    LOADER_CONFIG,
    MODEL,
    PIPELINE,
    PLUGIN,
    TENSOR,
    TRUST,
    VLLM,
)
from weightcache.protocol.command_lines.options import Options
from weightcache_daemon.engines.base import Job, Weights
from weightcache_daemon.engines.mapped import MappedCheckpoint
from weightcache_daemon.engines.tensors import extents_of
from weightcache_daemon.errors import out_of_memory, summary
from weightcache_daemon.settings import Config

# The key of a manifest's engine_data under which the builder that tunes finds vLLM's arguments.
ARGUMENTS = "vllm.arguments"
# vLLM's flags that a builder cannot follow.
_RESERVED = {
    **dict.fromkeys((MODEL, "--model-weights", "--hf-config-path", "--revision"), "MODEL names the files"),
    **dict.fromkeys((LOAD_FORMAT, LOADER_CONFIG), "that is for the engine"),
    "--config": "give its arguments one by one",
}
_OTHER_AXES = (PIPELINE, DATA, "--nnodes", "--prefill-context-parallel-size", "-pcp")


def load(job: Job) -> Weights:
    config = job.config
    arguments = arguments_for(config)
    if not find_spec("vllm"):
        raise SettingsError(f"the {PLUGIN} engine needs the package vllm; install it")
    if job.checkpoint.files.json(CONFIG_FILE) is None:
        raise InvalidModelError(f"the {PLUGIN} engine needs a folder with a {CONFIG_FILE}; give one")
    if 0 < len(devices.gpu_ids(config.devices)) < len(config.devices):
        raise SettingsError(f"vLLM needs a GPU for each of the {len(config.devices)} ranks; use fewer ranks")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    device = torch.device(devices.torch_name(config.devices[job.rank]))
    try:
        with vllm.Rank(arguments, job.rank, device, job.rendezvous).loading() as work:
            work.check_supported()
            publication = vllm.publication_of(work, MappedCheckpoint(job.checkpoint).tensors)
    except WeightCacheError:
        raise
    except Exception as error:  # vLLM raises all kinds
        traceback.print_exc()
        raise out_of_memory(error) or InvalidModelError(
            f"vLLM cannot load {config.path} ({summary(error)}); check the model and each --engine-arg"
        ) from None
    engine_data = {**publication.engine_data, ARGUMENTS: json.dumps(arguments)}
    return Weights(extents_of(publication, config.writable), publication.traits, engine_data)


def arguments_for(config: Config) -> list[str]:
    """`cli.components` has already moved the ranks, the dtype and the trust out of vLLM's words."""
    for option in Options.parse(VLLM, config.engine_args).given:
        advice = _RESERVED.get(option.flag)
        if option.flag in _OTHER_AXES and option.values != ("1",):
            advice = f"it shards by {TENSOR} alone"
        if advice:
            raise SettingsError(f"the {PLUGIN} engine does not take --engine-arg={option.words[0]}: {advice}")
    return [
        *config.engine_args,
        f"{MODEL}={config.path}",
        f"{TENSOR}={len(config.devices)}",
        TRUST if config.trust_remote_code else "--no-trust-remote-code",
        *([f"--dtype={config.dtype}"] if config.dtype else []),
    ]
