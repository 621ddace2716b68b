"""All that we use of vLLM."""

from __future__ import annotations

import functools
from typing import Any

from weightcache.engines.hooks import find
from weightcache.errors import SettingsError

_LOADERS = "vllm.model_executor.model_loader"
_ADAPTERS = "vllm.model_executor.models.adapters"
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
    "get_untied_head": [f"{_LOADERS}.weight_tying:_get_untied_lm_head"],
    "tie_if_alike": [f"{_LOADERS}.weight_tying:maybe_retie_word_embeddings"],
    "adapters": [f"{_ADAPTERS}:"],
    "load_dense_weights": [f"{_ADAPTERS}:_load_dense_weights"],
    "worker_class": [_WORKER],
    "determine_available_memory": [f"{_WORKER}.determine_available_memory"],
    "compile_or_warm_up_model": [f"{_WORKER}.compile_or_warm_up_model"],
    "version": ["vllm:__version__"],
}
_ENGINE = "vllm.v1.engine"
_POOL = "vllm.v1.core.block_pool:BlockPool"
_KV = "vllm.v1.worker.extensible_kv_cache"
HTTP_MODULE = "vllm.entrypoints.launchers.launcher"
# Without these, an engine lends no KV memory and borrows none.
_FOR_ROLLOUTS = {
    "AsyncLLM": [f"{_ENGINE}.async_llm:AsyncLLM"],
    "create_engine": [f"{_ENGINE}.async_llm:AsyncLLM.__init__"],
    "EngineCore": [f"{_ENGINE}.core:EngineCore"],
    "initialize_kv_caches": [f"{_ENGINE}.core:EngineCore._initialize_kv_caches"],
    "preempt": ["vllm.v1.core.sched.scheduler:Scheduler._preempt_request"],
    "evict_blocks": [f"{_POOL}.evict_blocks"],
    "environment": ["vllm.envs:"],
}
# Likewise, but only ranks import these.
_FOR_RESIZING = {
    "extend_kv_cache": [f"{_WORKER}.extend_kv_cache"],
    "measure_kv_cache_blocks": [f"{_KV}:measure_kv_cache_blocks"],
    "blocks_within": [f"{_KV}:ExtensibleKVCache.blocks_within"],
    "physical_bytes_for": [f"{_KV}:ExtensibleKVCache.physical_bytes_for"],
    "get_vmm_driver": ["vllm.utils.vmm_driver:get_vmm_driver"],
    "platform": ["vllm.platforms:current_platform"],
}
# Only `weightcache run` needs these.
_FOR_RESTARTS = {
    **_FOR_ROLLOUTS,
    **_FOR_RESIZING,
    "CoreEngineProcManager": [f"{_ENGINE}.utils:CoreEngineProcManager"],
    "monitor_engine_liveness": [f"{_ENGINE}.utils:CoreEngineProcManager.monitor_engine_liveness"],
    "launch_core_engines": [f"{_ENGINE}.utils:launch_core_engines"],
    "shutdown_seconds": [f"{_ENGINE}.utils:get_engine_process_shutdown_timeout"],
    "EngineZmqAddresses": [f"{_ENGINE}.utils:EngineZmqAddresses"],
    "preprocess_add_request": [f"{_ENGINE}.core:EngineCore.preprocess_add_request"],
    "MultiprocExecutor": ["vllm.v1.executor.multiproc_executor:MultiprocExecutor"],
    "shut_down_ranks": ["vllm.v1.executor.multiproc_executor:MultiprocExecutor.shutdown"],
    "EngineCoreClient": [f"{_ENGINE}.core_client:EngineCoreClient"],
    "make_async_mp_client": [f"{_ENGINE}.core_client:EngineCoreClient.make_async_mp_client"],
    "AsyncMPClient": [f"{_ENGINE}.core_client:AsyncMPClient"],
    "ping": [f"{_ENGINE}.core_client:AsyncMPClient.is_scheduler_paused_async"],
    "EngineDeadError": [f"{_ENGINE}.exceptions:EngineDeadError"],
    "Output": [f"{_ENGINE}:EngineCoreOutput"],
    "Outputs": [f"{_ENGINE}:EngineCoreOutputs"],
    "EventType": [f"{_ENGINE}:EngineCoreEventType"],
    "FinishReason": [f"{_ENGINE}:FinishReason"],
    "RequestError": ["vllm.outputs:RequestError"],
    "append_output_token_ids": ["vllm.v1.request:Request.append_output_token_ids"],
    "accept_tokens": ["vllm.v1.structured_output:StructuredOutputManager.accept_tokens"],
    "media_caches": ["vllm.multimodal.cache.factories:"],
    "media_cache_type": ["vllm.multimodal.cache.factories:_get_cache_type"],
    "http_launcher": [f"{HTTP_MODULE}:"],
    "create_server_socket": [f"{HTTP_MODULE}:create_server_socket"],
    "create_server_unix_socket": [f"{HTTP_MODULE}:create_server_unix_socket"],
    "get_mp_context": ["vllm.utils.system_utils:get_mp_context"],
    "init_device": [f"{_WORKER}.init_device"],
    "set_torch_memory_limit": [f"{_KV}:ExtensibleKVCache.set_torch_memory_limit"],
    "resize_segments": ["vllm.utils.extensible_tensor:ExtensibleTensor.resize_segments_"],
    "import_fd": ["vllm.utils.vmm_driver:VmmDriver.import_fd"],
    "BY_DESCRIPTOR": ["vllm.utils.vmm_driver:MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"],
    "insert_block_hash": [f"{_POOL}._insert_block_hash"],
    "remove_block_hashes": [f"{_POOL}._remove_cached_block_hashes"],
    "adapter_folder": ["vllm.lora.utils:get_adapter_absolute_path"],
    "nvml": ["vllm.third_party.pynvml:"],
}
SETTINGS_MODULE = "vllm.engine.arg_utils"
# `check` leaves these out, as a rank need not import them.
_FOR_SETTINGS = {
    "settings": [f"{SETTINGS_MODULE}:"],
    "EngineArgs": [f"{SETTINGS_MODULE}:EngineArgs"],
    "create_engine_config": [f"{SETTINGS_MODULE}:EngineArgs.create_engine_config"],
    "create_model_config": [f"{SETTINGS_MODULE}:EngineArgs.create_model_config"],
    "get_model_path": [f"{SETTINGS_MODULE}:get_model_path"],
    "hub_constants": ["huggingface_hub.constants:"],
}


@functools.cache
def hook(name: str) -> Any:
    return find("vLLM", (_PLACES | _FOR_RESTARTS | _FOR_SETTINGS)[name], "0.35 or 0.36")


def check(for_restarts: bool = False) -> None:
    for name in _PLACES | (_FOR_RESTARTS if for_restarts else {}):
        hook(name)


def allow_rollouts(in_rank: bool = False) -> bool:
    try:
        for name in _FOR_RESIZING if in_rank else _FOR_ROLLOUTS:
            hook(name)
    except SettingsError:
        return False
    return True
