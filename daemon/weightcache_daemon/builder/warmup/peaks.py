"""Measures the GPU memory that a warm-up takes, as torch's allocator sees it."""

import sys

import torch

from weightcache.memory import devices
from weightcache_daemon.builder.warmup.sweep import free_workspaces


class Gauge:
    def __init__(self, gpu_id: str) -> None:
        self._gpu = torch.device(devices.torch_name(gpu_id))

    def limit(self, room_bytes: int) -> None:
        """From now on, torch runs out of memory beyond that."""
        share = room_bytes / torch.cuda.get_device_properties(self._gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self._gpu)

    def reset(self) -> int:
        """Empty the allocator, and return what it still holds."""
        torch.cuda.synchronize(self._gpu)
        free_workspaces()
        torch.cuda.reset_peak_memory_stats(self._gpu)
        return torch.cuda.memory_reserved(self._gpu)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._gpu)


def has_compiled() -> bool:
    """Or tried to: a model on the host tier gives the compiler frames, and no graph."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and (utils.counters["stats"]["unique_graphs"] or utils.counters["frames"]["total"]))
