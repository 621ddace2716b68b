"""Timed ways to bring a checkpoint to the GPU. Each runs in a fork of a process that has imported this."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # or the forks could not use CUDA
    import instanttensor
    import torch
    from transformers import LlamaForCausalLM, logging

    import weightcache.engines.transformers.load  # noqa: F401

from tests.bench import probes
from tests.support.processes import memory_mib
from weightcache.client.attachment import map_shard
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache_daemon.builder import build
from weightcache_daemon.builder.resolve import resolve
from weightcache_daemon.settings import Config, Settings, from_json

probes.import_ahead()
logging.disable_progress_bar()


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def ours(path, engine):
    """As a builder does it. Also gives the checkpoint's digest, and the peak of host memory."""
    before = memory_mib("self", "VmRSS")
    plan = resolve(Settings(str(path), engine=engine), None, False, path.parent, lambda **news: None)
    config = from_json(Config, plan.config)
    seconds, (shard, descriptors) = probes.timed(
        lambda: build.fill(build.load(config, pb.ShardKey(), ""), lambda done: None)
    )
    peak = memory_mib("self", "VmHWM") - before
    tensors = map_shard(shard, descriptors).tensors
    sums = probes.checksums({name: each for name, each in tensors.items() if "rotary_emb" not in name})
    return seconds, sums, Traits.of(shard.manifest.fingerprint).digest, peak


def instant(path, backend, options):
    files = list(map(str, [path] if path.is_file() else path.glob("*.safetensors")))

    def load():
        with instanttensor.safe_open(
            files, "pt", 0, backend=instanttensor.Backend[backend], **options
        ) as file:
            return dict(file.tensors())

    return probes.checked(load)


def from_pretrained(path):
    return probes.checked(lambda: LlamaForCausalLM.from_pretrained(path, device_map="cuda").state_dict())


def pinned(size, step=1 << 28):
    """The link's limit."""
    source = torch.zeros(step, dtype=torch.uint8).pin_memory()
    target = source.cuda()
    start = time.perf_counter()
    for done in range(0, size, step):
        target[: size - done].copy_(source[: size - done], non_blocking=True)
    torch.cuda.synchronize()
    return time.perf_counter() - start
