"""vLLM's own CPU platform, less the compiled kernels that the official wheel lacks."""

import os
from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class StandInPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """On x86, vLLM would insist on Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """The worker brings its own."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Processes are started as on a GPU: a CPU's would always spawn, and always one more."""
        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        with mock.patch.dict(os.environ):
            super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        parallel.worker_cls = "stand_in_worker.StandInWorker"
        if not (cache := vllm_config.cache_config).kv_cache_memory_bytes:
            cache.enable_extensible_kv_cache = cache._extensible_kv_cache_resolved = True
            parallel.worker_cls = "stand_in_worker.ExtensibleWorker"
