"""What each engine calls things. Each engine's test_flags.py holds these tables to its parser."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TENSOR = "--tensor-parallel-size"
PIPELINE = "--pipeline-parallel-size"
DATA = "--data-parallel-size"
MODEL = "--model"
DTYPE = "--dtype"
MEDIA = "--limit-mm-per-prompt"
TRUST = "--trust-remote-code"
LOAD_FORMAT = "--load-format"
LOADER_CONFIG = "--model-loader-extra-config"
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
OFF = "false"

_PYTHON = re.compile(r"python[\d.]*")
_SIZES = {TENSOR: "1", PIPELINE: "1", DATA: "1"}


@dataclass(frozen=True)
class Dialect:
    name: str
    title: str
    # Those that serve, run with `python -m`. Both engines also have `NAME serve`.
    modules: tuple[str, ...]
    port: int
    aliases: Mapping[str, str]
    # With their defaults. The engine misses the cache unless it agrees with the daemon on each.
    shaping: Mapping[str, str]
    # Why the cache cannot serve an engine that has the flag, and the values that are harmless all the same.
    unsupported: Mapping[str, tuple[str, tuple[str, ...]]]

    def find(self, words: Sequence[str]) -> tuple[int, int] | None:
        """Where the server's program starts among these words, and where its arguments do."""
        for start, word in enumerate(words):
            program, end = os.path.basename(word), start + 1
            if program == self.name and list(words[end : end + 1]) == ["serve"]:
                return start, end + 1
            if _PYTHON.fullmatch(program):
                while end < len(words) and words[end].startswith("-") and words[end] != "-m":
                    end += 1
                if list(words[end : end + 2]) in (["-m", module] for module in self.modules):
                    return start, end + 2
        return None


_MOVES_WEIGHTS = "it moves weights that the cache owns"

VLLM = Dialect(
    name="vllm",
    title="vLLM",
    modules=("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry"),
    port=8000,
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
        **_SIZES,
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
        MEDIA: "{}",
        "--hf-overrides": "{}",
        "--engram-config": "",
    },
    unsupported={
        "--enable-sleep-mode": (_MOVES_WEIGHTS, (OFF,)),
        "--enable-eplb": (_MOVES_WEIGHTS, (OFF,)),
    },
)

SGLANG = Dialect(
    name="sglang",
    title="SGLang",
    modules=("sglang.launch_server",),
    port=30000,
    aliases={
        "--model-path": MODEL,
        "--tp": TENSOR,
        "--tp-size": TENSOR,
        "--pp-size": PIPELINE,
        "--dp": DATA,
        "--dp-size": DATA,
        "--ep": "--expert-parallel-size",
        "--ep-size": "--expert-parallel-size",
        "--attention-data-parallel-size": "--attn-dp-size",
        "--attention-context-parallel-size": "--attn-cp-size",
        "--decode-context-parallel-size": "--dcp-size",
        "--moe-data-parallel-size": "--moe-dp-size",
    },
    shaping={
        **_SIZES,
        DTYPE: "auto",
        "--expert-parallel-size": "1",
        "--attn-dp-size": "1",
        "--attn-cp-size": "1",
        "--dcp-size": "1",
        "--moe-dp-size": "1",
        "--moe-dense-tp-size": "",
        "--ep-num-redundant-experts": "0",
        "--init-expert-location": "trivial",
        "--enable-dp-lm-head": OFF,
        "--enable-fp32-lm-head": OFF,
        "--quantization": "",
        "--kv-cache-dtype": "auto",
        "--moe-a2a-backend": "none",
        "--moe-runner-backend": "auto",
        "--bf16-gemm-backend": "auto",
        "--fp4-gemm-backend": "auto",
        "--fp8-gemm-backend": "auto",
        "--model-impl": "auto",
        "--json-model-override-args": "{}",
    },
    unsupported={
        "--enable-eplb": (_MOVES_WEIGHTS, (OFF,)),
        "--elastic-ep-backend": (_MOVES_WEIGHTS, ("none",)),
        "--enable-memory-saver": (_MOVES_WEIGHTS, (OFF,)),
        "--enable-dp-attention": ("it changes what --dp-size means; use --attn-dp-size", ()),
    },
)

DIALECTS = {VLLM.name: VLLM, SGLANG.name: SGLANG, "vllm-plugin": VLLM}
