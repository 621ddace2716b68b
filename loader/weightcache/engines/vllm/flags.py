"""vLLM's flags. Its test_flags.py holds these tables to its parser."""

from typing import Any

from weightcache.engines.dialect import (
    DATA,
    DTYPE,
    MOVES_WEIGHTS,
    OFF,
    PIPELINE,
    SIZES,
    TENSOR,
    Dialect,
)

LOADER_CONFIG = "--model-loader-extra-config"
_MEDIA = "--limit-mm-per-prompt"


def _media_left_out(limits: Any) -> Any:
    """Only a limit of 0 leaves weights out."""
    if not isinstance(limits, dict):
        return limits
    counts = {kind: each.get("count") if isinstance(each, dict) else each for kind, each in limits.items()}
    return {kind.removesuffix(".count"): 0 for kind, count in counts.items() if count == 0}


VLLM = Dialect(
    name="vllm",
    title="vLLM",
    modules=("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry"),
    port=8000,
    gpu_share="--gpu-memory-utilization",
    aliases={
        "-tp": TENSOR,
        "--tensor-parallel": TENSOR,
        "-pp": PIPELINE,
        "-dp": DATA,
        "-dpa": "--data-parallel-address",
        "-dpl": "--data-parallel-size-local",
        "-dpn": "--data-parallel-rank",
        "-dpr": "--data-parallel-start-rank",
        "-ep": "--enable-expert-parallel",
        "-q": "--quantization",
        "-sc": "--speculative-config",
        "-n": "--nnodes",
        "-r": "--node-rank",
    },
    shaping={
        **SIZES,
        DTYPE: "auto",
        "--enable-expert-parallel": OFF,
        "--expert-placement-strategy": "linear",
        "--quantization": "",
        "--quantization-config": "",
        "--kv-cache-dtype": "auto",
        "--kv-cache-dtype-skip-layers": "",
        "--moe-backend": "auto",
        "--linear-backend": "auto",
        "--language-model-only": OFF,
        "--mm-encoder-only": OFF,
        _MEDIA: "{}",
        "--hf-overrides": "{}",
        "--engram-config": "",
    },
    unsupported={
        "--enable-sleep-mode": (MOVES_WEIGHTS, (OFF,)),
        "--enable-eplb": (MOVES_WEIGHTS, (OFF,)),
    },
    essences={_MEDIA: _media_left_out},
    has_disable_flags=True,
    stock_image="vllm-openai",
    tripwire="VLLM_ENABLE_V1_MULTIPROCESSING",  # read as a number, after the plugins and before the model
    tokenizer_revision="--tokenizer-revision",
)
