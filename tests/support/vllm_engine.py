"""Runs inside an engine process that has a real vLLM."""

import gc
import os

from vllm import LLM, SamplingParams, envs
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader import get_model_loader

import weightcache
from weightcache.adapters.slots import slots

OPTIONS = dict(
    enforce_eager=True,
    gpu_memory_utilization=0.2,
    kv_cache_memory_bytes=256 << 20,
    max_model_len=128,
    max_num_seqs=4,
    skip_tokenizer_init=True,
)


def start(model, **options):
    return LLM(str(model), **{**OPTIONS, "load_format": "weightcache", **options})


def refusal(model, **options):
    """The error with which a start fails. The process can then try another."""
    try:
        start(model, **options)
    except weightcache.WeightCacheError as error:
        said = f"{type(error).__name__}: {error}"
    else:
        raise AssertionError("vLLM started")
    gc.collect()
    cleanup_dist_env_and_memory()
    return said


def tokens(llm):
    prompts = [{"prompt_token_ids": list(range(first, first + 8))} for first in (10, 100)]
    greedy = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, detokenize=False)
    return [list(llm.generate(each, greedy, use_tqdm=False)[0].outputs[0].token_ids) for each in prompts]


def tables(worker):
    """What a rank's autotuner will find."""
    return sorted(os.listdir(envs.VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR))


def facts(llm):
    """One record for each rank."""
    return llm.collective_rpc(_facts)


def _facts(worker):
    model, config = worker.get_model(), worker.vllm_config
    cache = weightcache.attachment_of(model)
    private = [each for each in slots(model) if not (cache and cache.holds(each.tensor))]
    return dict(
        attached=bool(cache),
        private_parameters=[each.name for each in private if each.attribute in each.module._parameters],
        private_bytes=sum(each.tensor.nbytes for each in private if each.attribute != "kv_cache"),
        mapped_bytes=weightcache.external_bytes(),
        external_bytes=get_model_loader(config.load_config).get_external_weight_memory(config),
        fallbacks=weightcache.fallback_counts(),
    )
