"""vLLM's CPU worker, with kernels in plain torch."""

import stand_in_kernels
import torch
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils import cpu_resource_utils
from vllm.v1.worker.cpu_worker import CPUWorker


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
