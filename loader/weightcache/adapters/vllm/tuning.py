"""vLLM's FlashInfer autotuning, and where it keeps the results."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

TUNING_VARIABLE = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"


def share_tuning() -> Path | None:
    """Keep the autotuner's results beside vLLM's compile cache, which builders and engines share."""
    if root := os.environ.get("VLLM_CACHE_ROOT"):
        os.environ.setdefault(TUNING_VARIABLE, os.path.join(root, "autotune"))
    return Path(folder) if (folder := os.environ.get(TUNING_VARIABLE)) else None


@dataclass(frozen=True)
class Tuner:
    config: Any
    runner: Any

    def objection(self) -> str | None:
        """Why an engine with these arguments would not tune."""
        from vllm.platforms import current_platform

        if self.config.kernel_config.enable_flashinfer_autotune is False:
            return "vLLM's arguments turn its autotuner off"
        if not current_platform.has_device_capability(90):
            return "vLLM tunes only on GPUs of compute capability 9.0 or more"
        return None

    def tune(self) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.warmup.kernel_warmup import flashinfer_autotune
        from vllm.platforms import current_platform

        with set_current_vllm_config(self.config):
            current_platform.update_block_size_for_backend(self.config)
            flashinfer_autotune(self.runner, skip_attn=True)  # attention needs a KV cache

    def run(self) -> None:
        """The largest batch, as an engine runs it at its start."""
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.config), torch.inference_mode():
            self.runner.profile_run()
