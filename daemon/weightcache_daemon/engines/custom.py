"""The tensors that a user's own function publishes."""

import gc
from dataclasses import replace
from pathlib import Path

import torch

from weightcache import devices
from weightcache.checkpoints.files import CONFIG_FILE
from weightcache.publication import BuildRequest, Publication, publish
from weightcache_daemon.engines import functions
from weightcache_daemon.engines.base import Job, Weights
from weightcache_daemon.engines.mapped import MappedCheckpoint
from weightcache_daemon.engines.tensors import extents_of


def load(job: Job) -> Weights:
    config = job.config
    job.checkpoint.check_as_stored()
    mapped = MappedCheckpoint(job.checkpoint)
    request = BuildRequest(
        path=Path(config.path),
        tensors=mapped.tensors,
        config=job.checkpoint.files.json(CONFIG_FILE),
        dtype=getattr(torch, config.dtype) if config.dtype else None,
        rank=job.rank,
        ranks=len(config.devices),
        device=torch.device(devices.torch_name(config.devices[job.rank])),
    )
    result = functions.find(config.engine)(request)
    result = result if isinstance(result, Publication) else publish(result)
    if torch.cuda.is_initialized():  # the segments need the room that the module had
        gc.collect()
        torch.cuda.empty_cache()
    traits = replace(result.traits, code_digest=functions.code_digest(config.engine))
    return Weights(mapped.from_files(extents_of(result, config.writable)), traits, result.engine_data)
