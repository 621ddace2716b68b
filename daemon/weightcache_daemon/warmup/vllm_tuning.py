"""Runs vLLM's own autotuning on a shard of the vllm-plugin engine, and judges the result."""

import json
import os
from dataclasses import dataclass

import torch

from weightcache.adapters import flashinfer, vllm
from weightcache.attachment import Attachment
from weightcache.protocol import messages as pb
from weightcache.protocol.status import ConditionType, Untuned, untuned
from weightcache_daemon.engines.vllm_plugin import ARGUMENTS
from weightcache_daemon.warmup.tables import CACHED, TUNED
from weightcache_daemon.warmup.tune import cause_in


@dataclass(frozen=True)
class _Resident:
    """The shard as a source of vLLM's model."""

    cache: Attachment

    def model(self, load: vllm.Load) -> torch.nn.Module:
        return vllm.assemble(load, self.cache.tensors, self.cache.manifest.engine_data)

    def external_bytes(self, load: vllm.Load) -> int:
        return 0  # a builder has no budget


def tune(cache: Attachment, rendezvous: str) -> pb.Tuning:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    manifest, folder = cache.manifest, vllm.share_tuning()
    rank = vllm.Rank(json.loads(manifest.engine_data[ARGUMENTS]), manifest.key.rank, cache.device, rendezvous)
    tuner = rank.tuner(_Resident(cache))
    if objection := tuner.objection():
        return pb.Tuning(verdict=untuned(Untuned.NOTHING_TO_TUNE, objection))
    with flashinfer.watching() as tuning:
        tuner.tune()
    with flashinfer.watching() as running:  # the autotuner can finish in silence with nothing tuned
        tuner.run()
    is_saved = bool(folder and any(path.is_file() for path in folder.rglob("*")))
    return pb.Tuning(verdict=judge(tuning, running, is_saved), profiled=tuning.profiled)


def judge(tuning: flashinfer.Activity, running: flashinfer.Activity, is_saved: bool) -> pb.Condition:
    calls = running.hits + running.misses
    if not (calls or tuning.profiled):
        return untuned(Untuned.NOTHING_TO_TUNE, "vLLM ran no FlashInfer operation that can be tuned")
    if not running.hits:
        return untuned(
            Untuned.FAILED, f"vLLM's autotuner left no entry that a run then used{cause_in(tuning)}"
        )
    if not is_saved:
        return untuned(Untuned.FAILED, "vLLM's autotuner saved nothing where engines look; check --cache-dir")
    return pb.Condition(
        type=ConditionType.AUTOTUNED,
        status=True,
        reason=TUNED if tuning.profiled else CACHED,
        message=f"vLLM's autotuner has entries for {running.hits} of a run's {calls} FlashInfer calls",
    )
