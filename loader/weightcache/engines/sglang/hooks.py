"""All that we use of SGLang."""

from __future__ import annotations

import functools
from typing import Any

from weightcache.engines.hooks import find

_LOADER = "srt.model_loader.loader"
_RUNNER = "srt.model_executor.model_runner_components"
_PLACES = {
    "load_plugins": "srt.plugins:load_plugins",
    "plugin_hook": "srt.plugins.hook_registry:plugin_hook",
    "AROUND": "srt.plugins.hook_registry:HookType.AROUND",
    "get_tokenizer": "srt.hf_transformers:get_tokenizer",
    "get_processor": "srt.hf_transformers:get_processor",
    "add_load_format_choices": "srt.arg_groups.choices:add_load_format_choices",
    "LoadConfig": "srt.configs.load_config:LoadConfig",
    "verify_load_format": "srt.configs.load_config:LoadConfig._verify_load_format",
    "http_server": "srt.entrypoints.http_server:",
    "reserve_http_socket": "srt.entrypoints.http_server:_reserve_http_socket",
    "freeze_after_warm_up": "srt.entrypoints.http_server:_freeze_gc_after_server_warmup",
}
# Only a rank needs these.
_FOR_RANKS = {
    "BaseModelLoader": f"{_LOADER}:BaseModelLoader",
    "preloaded_weights_bytes": f"{_LOADER}:BaseModelLoader.preloaded_weights_bytes",
    "get_model_loader": f"{_LOADER}:get_model_loader",
    "load_and_postprocess": f"{_LOADER}:DefaultModelLoader.load_weights_and_postprocess",
    "load_weights_only": f"{_LOADER}:DefaultModelLoader.load_weights_only",
    "postprocess_weights": f"{_LOADER}:DefaultModelLoader.postprocess_weights",
    "runner_loading": f"{_RUNNER}.load_model_utils:",
    "runner_get_model_loader": f"{_RUNNER}.load_model_utils:get_model_loader",
    "runner_updates": f"{_RUNNER}.weight_updater:",
    "runner_guard": f"{_RUNNER}.weight_updater:assert_weight_cache_inactive",
    "scheduler_updates": "srt.managers.scheduler_components.weight_updater:",
    "scheduler_guard": "srt.managers.scheduler_components.weight_updater:assert_weight_cache_inactive",
    "checker": "srt.model_executor.weight_checker:",
    "checker_guard": "srt.model_executor.weight_checker:assert_weight_cache_inactive",
    "is_in_mistrals_format": "srt.hf_transformers.mistral_utils:is_mistral_native_checkpoint",
    "load_specs": "srt.weight_cache.config:",
    "build_load_spec": "srt.weight_cache.config:build_load_spec",
    "weight_files": "srt.weight_cache.config:_weight_files",
    "layout_switches": "srt.weight_cache.config:_raw_only_settings",
    "tuning": "srt.model_executor.runner.flashinfer_autotune:",
    "tuning_get_model": "srt.model_executor.runner.flashinfer_autotune:get_model",
    "rotary_tables": "srt.layers.rotary_embedding.factory:_ROPE_DICT",
    **{
        f"get_{bag}": f"srt.runtime_context:get_{bag}"
        for bag in ("model", "exec", "parallel", "device", "spec")
    },
    "version": "version:__version__",
}
_SAVER = "srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterNoop"
_SIZING = "srt.mem_cache.kv_cache_configurator"
# Only `weightcache run` needs these.
_FOR_RESTARTS = {
    **{
        name.lstrip("_"): f"srt.entrypoints.http_server:{name}"
        for name in (
            *("launch_server", "_setup_and_run_http_server", "init_tokenizer_manager"),
            *("run_scheduler_process", "run_detokenizer_process"),
        )
    },
    "abort_request": "srt.managers.io_struct:AbortReq",
    "release_request": "srt.managers.io_struct:ReleaseMemoryOccupationReqInput",
    "resume_request": "srt.managers.io_struct:ResumeMemoryOccupationReqInput",
    "abort": "srt.managers.tokenizer_manager:TokenizerManager._handle_abort_req",
    "scheduler_pids": "srt.managers.data_parallel_controller:SCHEDULER_PIDS_ARG",
    "environment": "srt.environ:envs",
    "idle_memory_saver": _SAVER,
    "sizing": f"{_SIZING}:",
    "free_gib": f"{_SIZING}:get_available_gpu_memory",
    "kv_budget": f"{_SIZING}:KVCacheConfigurator._profile_available_bytes",
    "get_schedule": "srt.runtime_context:get_schedule",
}


@functools.cache
def hook(name: str) -> Any:
    return find("SGLang", [f"sglang.{(_PLACES | _FOR_RANKS | _FOR_RESTARTS)[name]}"], "1.0.1")


def check_for_ranks() -> None:
    for name in _FOR_RANKS:
        hook(name)


def check_for_restarts() -> None:
    for name in _FOR_RESTARTS:
        hook(name)
