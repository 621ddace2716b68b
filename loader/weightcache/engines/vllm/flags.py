"""vLLM's flags. Its test_flags.py holds these tables to its parser."""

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

VLLM = Dialect(
    name="vllm",
    title="vLLM",
    modules=("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry"),
    port=8000,
    gpu_share="--gpu-memory-utilization",
    cache_variable="VLLM_CACHE_ROOT",
    aliases={
        "-tp": TENSOR,
        "--tensor-parallel": TENSOR,
        "-pp": PIPELINE,
        "-dp": DATA,
        "-dpa": "--data-parallel-address",
        "-dpl": "--data-parallel-size-local",
        "-dpn": "--data-parallel-rank",
        "-dpp": "--data-parallel-rpc-port",
        "-dpr": "--data-parallel-start-rank",
        "-ep": "--enable-expert-parallel",
        "-q": "--quantization",
        "-sc": "--speculative-config",
        "-n": "--nnodes",
        "-r": "--node-rank",
    },
    shaping=(
        *SIZES,
        DTYPE,
        "--enable-expert-parallel",
        "--expert-placement-strategy",
        "--quantization",
        "--quantization-config",
        "--kv-cache-dtype",
        "--kv-cache-dtype-skip-layers",
        "--moe-backend",
        "--linear-backend",
        "--language-model-only",
        "--mm-encoder-only",
        "--limit-mm-per-prompt",
        "--hf-overrides",
        "--engram-config",
    ),
    unsupported={
        "--enable-sleep-mode": (MOVES_WEIGHTS, (OFF,)),
        "--enable-eplb": (MOVES_WEIGHTS, (OFF,)),
    },
    rank_ports={"--master-port": 29501, "--data-parallel-rpc-port": 29550},
    peer_flags=("-transfer-config", "--kv-offloading-backend", "--model-share-config"),
    has_disable_flags=True,
    stock_image="vllm-openai",
    tripwire="VLLM_ENABLE_V1_MULTIPROCESSING",  # read as a number, after the plugins and before the model
    shares_across_releases=True,
)
