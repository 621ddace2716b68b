"""What ties a core to something other than its one server."""

from typing import Any

from weightcache.engines.arguments import FORMAT


def obstacle(config: Any) -> str | None:
    parallel, media = config.parallel_config, config.model_config.multimodal_config
    found = {
        "data parallelism": parallel.data_parallel_size > 1 or parallel.enable_elastic_ep,
        "several API servers": parallel._api_process_count > 1,
        "several nodes": parallel.nnodes > 1,
        "this executor": parallel.distributed_executor_backend not in ("uni", "mp"),
        "its own fault tolerance": parallel.enable_fault_tolerance,
        "a KV or encoder connector": config.kv_transfer_config or config.ec_transfer_config,
        "KV events": config.kv_events_config,
        "media in shared memory": media
        and (media.mm_tensor_ipc == "torch_shm" or media.mm_processor_cache_type == "shm"),
        "a late-interaction model": config.model_config.score_type == "late-interaction",
        "a load from disk": config.load_config.load_format != FORMAT,
    }
    return next((name for name, is_used in found.items() if is_used), None)
