"""All that we use of vLLM. No release is refused for its number, but only for lacking one of these."""

from __future__ import annotations

import functools
from pkgutil import resolve_name
from typing import Any

from weightcache.errors import SettingsError

_LOADERS = "vllm.model_executor.model_loader"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
# Each with the places that it has had, the newest first.
_PLACES = {
    "BaseModelLoader": [f"{_LOADERS}:BaseModelLoader"],
    "register_model_loader": [f"{_LOADERS}:register_model_loader"],
    "get_model_loader": [f"{_LOADERS}:get_model_loader"],
    "get_external_weight_memory": [f"{_LOADERS}:BaseModelLoader.get_external_weight_memory"],
    "record_external_weight_charge": [
        "vllm.preload.utils:record_external_weight_charge",
        f"{_LOADERS}.weight_cache.utils:record_external_weight_charge",
    ],
    "finalize_layerwise_processing": [f"{_LOADERS}.reload:finalize_layerwise_processing"],
    "ModelConfig": ["vllm.config:ModelConfig"],
    "compile_factors": ["vllm.config:ModelConfig.compile_factors"],
    "get_local_gpu_index": ["vllm.config:ParallelConfig.get_local_gpu_index"],
    "get_world_group": ["vllm.distributed:get_world_group"],
    "get_tp_group": ["vllm.distributed:get_tp_group"],
    "get_pp_group": ["vllm.distributed:get_pp_group"],
    "rotary_tables": ["vllm.model_executor.layers.rotary_embedding:_ROPE_DICT"],
    "worker_class": [_WORKER],
    "determine_available_memory": [f"{_WORKER}.determine_available_memory"],
    "compile_or_warm_up_model": [f"{_WORKER}.compile_or_warm_up_model"],
    "CoreEngineProcManager": ["vllm.v1.engine.utils:CoreEngineProcManager"],
    "monitor_engine_liveness": ["vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness"],
    "version": ["vllm:__version__"],
}


@functools.cache
def hook(name: str) -> Any:
    for place in _PLACES[name]:
        try:
            return resolve_name(place)
        except (ImportError, AttributeError) as error:
            cause = error
    raise SettingsError(
        f"this vLLM has no {' or '.join(_PLACES[name])} ({cause}); "
        "use vLLM 0.35 or 0.36, or a later weightcache",
        reason="UnsupportedVersion",
    )


def check() -> None:
    for name in _PLACES:
        hook(name)
