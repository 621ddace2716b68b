"""Gives vLLM a `--load-format` whose models come from a source of ours."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch

from weightcache.adapters.vllm.load import Load
from weightcache.errors import SettingsError


class Source(Protocol):
    """What stands behind a load format."""

    def model(self, load: Load) -> torch.nn.Module: ...

    def external_bytes(self, load: Load) -> int: ...


def register(load_format: str, source_for: Callable[[Any], Source]) -> None:
    """Through vLLM's public interface alone. `source_for` gets --model-loader-extra-config."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class WeightCacheLoader(BaseModelLoader):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            super().__init__(load_config)
            self._source = source_for(load_config.model_loader_extra_config)

        def get_external_weight_memory(self, vllm_config: Any) -> int:
            held = self._source.external_bytes(Load(vllm_config, vllm_config.model_config))
            _charge(load_format, held)
            return held

        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
            return self._source.model(Load(vllm_config, model_config, prefix))

        def download_model(self, model_config: Any) -> None:
            """The keeper has the weights, and a fallback fetches its own."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            raise SettingsError("cached weights are read-only; use `weightcache reload`, and restart vLLM")

    register_model_loader(load_format)(WeightCacheLoader)


def _charge(name: str, held: int) -> None:
    """0.35 works out its budget again from this account if it gives up its extensible KV cache."""
    with suppress(ImportError):  # 0.32 has none
        from vllm.model_executor.model_loader.weight_cache.utils import record_external_weight_charge

        record_external_weight_charge(name, held)
