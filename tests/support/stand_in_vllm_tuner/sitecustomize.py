"""A stand-in for vLLM's autotuning pass, which needs a GPU. The worker and the model around it are real.

It goes with the stand-in for FlashInfer, whose own sitecustomize this file hides.
"""

import os
import sys
from pathlib import Path


def autotune(runner, skip_attn):
    from flashinfer.autotuner import AutoTuner, autotune

    with autotune(True):
        runner.profile_run()
    folder = Path(os.environ["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    AutoTuner.get().save_configs(folder / f"rank{runner.parallel_config.rank}.json")


def install(tuner):
    import flashinfer
    from vllm.model_executor.warmup import kernel_warmup

    def multiply(layer, inputs):
        flashinfer.mm_bf16(inputs[0], layer.weight.t())

    kernel_warmup.flashinfer_autotune = autotune
    tuner.runner.get_model().model.layers[0].mlp.down_proj.register_forward_pre_hook(multiply)


if "serve" in sys.orig_argv:
    from weightcache_daemon.keeper import preparation

    preparation.gpu_ids = list
elif "weightcache_daemon.builder'" in " ".join(sys.orig_argv):
    from weightcache.adapters.vllm import Tuner

    Tuner.objection = install
