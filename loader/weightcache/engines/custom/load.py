"""The tensors that a user's own function publishes."""

import gc
from dataclasses import replace
from pathlib import Path

import torch

from weightcache.checkpoint.files import CONFIG_FILE
from weightcache.client.publication import BuildRequest, Publication, publish
from weightcache.engines.custom import functions
from weightcache.engines.stored.extents import extents_of
from weightcache.engines.stored.job import Job, Weights
from weightcache.engines.stored.mapped import MappedCheckpoint
from weightcache.memory import devices


def load(job: Job) -> Weights:
    job.checkpoint.check_as_stored()
    choices, mapped = job.choices, MappedCheckpoint(job.checkpoint)
    request = BuildRequest(
        path=Path(choices.path),
        tensors=mapped.tensors,
        config=job.checkpoint.files.json(CONFIG_FILE),
        dtype=getattr(torch, choices.dtype) if choices.dtype else None,
        rank=job.rank,
        ranks=len(choices.devices),
        device=torch.device(devices.torch_name(choices.devices[job.rank])),
    )
    result = functions.find(choices.engine)(request)
    result = result if isinstance(result, Publication) else publish(result)
    if torch.cuda.is_initialized():  # the segments need the room that the module had
        gc.collect()
        torch.cuda.empty_cache()
    traits = replace(result.traits, code_digest=functions.code_digest(choices.engine))
    return Weights(mapped.from_files(extents_of(result, choices.writable)), traits, result.engine_data)
