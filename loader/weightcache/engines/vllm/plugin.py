"""Gives vLLM `--load-format weightcache`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from weightcache.engines import hub_copy
from weightcache.engines.arguments import FORMAT
from weightcache.engines.vllm import garbage, hooks, settings
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import LENDING_VARIABLE, RESUMING_VARIABLE
from weightcache.engines.vllm.takeover import inside
from weightcache.errors import SettingsError
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE

if TYPE_CHECKING:
    import torch

log = logging.getLogger("vllm.weightcache")  # vLLM shows only its own loggers


def register() -> None:
    """The entry point. vLLM calls it in every process, where an error would stop other formats too."""
    try:
        hook("register_model_loader")(FORMAT)(_loader_class())
        if RESUMING_VARIABLE in os.environ:  # a core that was spawned has inherited no patch
            inside.install()
        if LENDING_VARIABLE in os.environ:
            from weightcache.engines.vllm.takeover.kv import estate

            estate.install()
        settings.install()
    except SettingsError as error:
        log.error("--load-format %s is not available: %s", FORMAT, error)


def _loader_class() -> type:
    from weightcache.engines.ranks.source import source_for
    from weightcache.engines.vllm.load import VllmLoad
    from weightcache.engines.vllm.takeover.kv import estate, room

    class WeightCacheLoader(hook("BaseModelLoader")):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            super().__init__(load_config)
            hooks.check()
            garbage.keep_imports_frozen()
            self._fallback = _wants_fallback(load_config.model_loader_extra_config)

        def get_external_weight_memory(self, vllm_config: Any) -> int:
            load = VllmLoad(vllm_config, vllm_config.model_config)
            estate.stay_clear(load.device)
            held = source_for(load.rank, self._fallback).external_bytes(load)
            # vLLM works out its budget again from this account, if it gives up its extensible KV cache.
            hook("record_external_weight_charge")(FORMAT, held)
            return held

        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
            load, target = VllmLoad(vllm_config, model_config, prefix), vllm_config.model_config
            if BUILDER_SOCKET_VARIABLE in os.environ and target.revision:
                # By a builder's second start, vLLM has fetched all that it will ever ask for.
                tokenizer = model_config.tokenizer, model_config.tokenizer_revision
                hub_copy.save(str(target.revision), [(model_config.model, model_config.revision), tokenizer])
            model = source_for(load.rank, self._fallback).model(load, _is_draft(vllm_config, model_config))
            if vllm_config.cache_config.enable_extensible_kv_cache:
                room.note_load()
            return model

        def download_model(self, model_config: Any) -> None:
            """The keeper has the weights, and a fallback fetches its own."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            raise SettingsError("cached weights are read-only; use `weightcache reload`, and restart vLLM")

    return WeightCacheLoader


def _is_draft(config: Any, model_config: Any) -> bool:
    if not (speculation := config.speculative_config):
        return False
    # A method that has no model of its own names the target as its draft.
    has_own = speculation.draft_model_config is not speculation.target_model_config
    return (
        has_own and model_config is speculation.draft_model_config
    ) or model_config is not config.model_config


def _wants_fallback(options: Any) -> bool:
    is_known = isinstance(options, Mapping) and options.keys() <= {"fallback"}
    if not (is_known and isinstance(fallback := options.get("fallback", False), bool)):
        raise SettingsError(
            f'--model-loader-extra-config takes only {{"fallback": true}} or false here, not {options!r}'
        )
    return fallback
