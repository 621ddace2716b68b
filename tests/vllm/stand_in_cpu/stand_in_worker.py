"""vLLM's CPU worker, with kernels in plain torch."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import stand_in_kernels
import stand_in_vmm
import torch
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils import cpu_resource_utils
from vllm.v1.worker.cpu import attn_utils
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache, measure_kv_cache_blocks

with suppress(ModuleNotFoundError):  # in a pod with no label, whose fixed KV cache needs none of it
    from weightcache.engines.vllm.takeover.kv import room


class StandInWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        stand_in_kernels.install()
        torch.set_num_threads(1)
        # Data-parallel copies would each need a NUMA node.
        cpu_resource_utils.get_visible_memory_node = lambda *_: cpu_resource_utils.get_memory_affinity()
        super().__init__(*arguments, **options)

    def init_device(self):
        """A GPU's worker asks this before it measures the free memory."""
        super().init_device()
        self.external_bytes = get_model_loader(self.load_config).get_external_weight_memory(self.vllm_config)


class ExtensibleWorker(StandInWorker):
    """Its KV cache gets its memory last, as on a GPU."""

    requested_memory, init_free_memory = 4 << 20, stand_in_vmm.MEMORY_BYTES
    init_snapshot = SimpleNamespace(free_memory=init_free_memory, total_memory=init_free_memory)

    def __init__(self, vllm_config, *arguments, **options):
        """A CPU's worker would take the share to be of the host's memory."""
        with mock.patch.object(vllm_config.cache_config, "gpu_memory_utilization", 0.04):
            super().__init__(vllm_config, *arguments, **options)

    def init_device(self):
        stand_in_vmm.install()
        room.note_use(self)  # only a GPU's worker has the hook for that
        super().init_device()
        stand_in_vmm.make_context()
        if stand_in_vmm.SHARED:
            self.init_free_memory, self.requested_memory = torch.accelerator.get_memory_info()
        runner, initialize = self.model_runner, self.model_runner.initialize_kv_cache

        def initialize_extensible(config, extensible, **options):
            layout = self.cache_config.get_resolved_kv_cache_layout()
            cache = runner.extensible_kv_cache = ExtensibleKVCache(config, self.device, layout)
            attn_utils.allocate_kv_cache = partial(attn_utils.allocate_kv_cache, allocate=cache.allocate)
            initialize(config, **options)

        runner.initialize_kv_cache = initialize_extensible

    def determine_available_memory(self):
        return stand_in_vmm.MEMORY_BYTES if stand_in_vmm.SHARED else 8 << 20

    def compile_or_warm_up_model(self):
        blocks = measure_kv_cache_blocks(
            self.model_runner.extensible_kv_cache,
            self.vllm_config,
            self.device,
            init_free_memory=self.init_free_memory,
            requested_memory=self.requested_memory,
        )
        return super().compile_or_warm_up_model()._replace(num_kv_blocks=blocks)
