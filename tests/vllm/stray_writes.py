"""A plugin for vLLM's workers. At a signal one writes to an illegal address, and may damage blocks first."""

import signal
from pathlib import Path

FAULT, DAMAGE_AND_FAULT = signal.SIGUSR2, signal.SIGRTMIN


def register():
    import torch
    from vllm.v1.worker.gpu_worker import Worker

    extend = Worker.extend_kv_cache

    def extend_and_listen(worker, blocks):
        extend(worker, blocks)
        cache = worker.model_runner.extensible_kv_cache

        def fault(number, _):
            if number == DAMAGE_AND_FAULT:  # with NaNs, in the null block and every third after it
                cache.buffer.segment_view(0).view(blocks, -1)[::3] = 255
            cache.buffer.full_view()[-8:] = 0  # an address that has no memory
            torch.accelerator.synchronize()

        for number in (FAULT, DAMAGE_AND_FAULT):
            signal.signal(number, fault)

    Worker.extend_kv_cache = extend_and_listen


def add_to(site):
    site.add_plugin("stray_writes", Path(__file__).read_text())
