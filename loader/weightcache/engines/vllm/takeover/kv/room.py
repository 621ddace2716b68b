"""The GPU memory that a core needs beside the weights and the KV cache."""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

import torch

from weightcache.engines.ranks.attaching import await_build, passing_bytes
from weightcache.engines.vllm.hooks import hook
from weightcache.memory import devices

# Set where the first core is to leave room for a standby.
VARIABLE = "WEIGHTCACHE_VLLM_STANDBY"
_WARM_UP_BYTES = 128 << 20
# For a standby's warm-up, with that KV memory.
_SPARE_BYTES = 2 * _WARM_UP_BYTES
_load_peaks: list[int] = []


def used_bytes() -> dict[str, int]:
    """By GPU. NVML can tell before this process has a context."""
    nvml = hook("nvml")
    nvml.nvmlInit()
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return {nvml.nvmlDeviceGetUUID(each): nvml.nvmlDeviceGetMemoryInfo(each).used for each in handles}


def note_use(worker: Any) -> None:
    if VARIABLE in os.environ:
        await_build()  # or weights that are still loading would count as this core's own
        worker.weightcache_used_before = used_bytes()


def note_use_before_start() -> None:
    init_device = hook("init_device")

    def note_and_init(worker: Any) -> None:
        note_use(worker)
        init_device(worker)

    hook("worker_class").init_device = note_and_init


def note_load() -> None:
    """For a moment an attach takes twice the largest tensor. vLLM is about to reset torch's peak."""
    if VARIABLE in os.environ:
        passed = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() + max(passing_bytes)
        _load_peaks.append(_used_here() + passed)


def note_profile(worker: Any) -> None:
    worker.weightcache_used_at_profile = _used_here()


def for_a_standby(worker: Any, cache: Any) -> int:
    """The most that this core has held: as it attached, in its largest step, or with its graphs.

    A standby takes that step before it captures any graph, and warms up with small ones.
    """
    in_largest_step = worker.weightcache_used_at_profile + cache.reserved_headroom_bytes
    peak = max(*_load_peaks, in_largest_step, _used_here() - cache.physical_bytes)
    return int(max(peak - worker.weightcache_used_before[devices.current_id()], 0)) + _SPARE_BYTES


def _used_here() -> int:
    return used_bytes()[devices.current_id()]


def blocks_without(worker: Any, cache: Any, size: int) -> int:
    """vLLM sizes its KV cache again, and caps torch, as if another process had that much of the GPU."""
    platform = hook("platform")
    free = platform.free_device_memory
    with mock.patch.object(platform, "free_device_memory", lambda device: free(device) - size):
        blocks = hook("measure_kv_cache_blocks")(
            cache,
            worker.vllm_config,
            worker.device,
            init_free_memory=worker.init_free_memory - size,
            requested_memory=int(worker.requested_memory),
        )
    return int(blocks)


def profile_while_others_leave(wrapper: Any) -> Any:
    """vLLM would fail if more is free than at the start, as it is once another core has ended."""
    worker = wrapper.worker
    start = worker.init_snapshot
    with (
        mock.patch.object(start, "free_memory", start.free_memory + start.total_memory),
        mock.patch.object(worker, "requested_memory", worker.requested_memory + start.total_memory),
    ):
        return worker.determine_available_memory()


def warm_up_in_less(worker: Any, spoken_for: int | None) -> None:
    """vLLM would take what is free, which differs between ranks and is another core's to grow into.

    With None it takes very little, and skips the large steps by which a first core sizes its memory.
    """
    cache = worker.model_runner.extensible_kv_cache
    fitting = max(_WARM_UP_BYTES // cache.bytes_per_block, 4)
    if spoken_for is not None:
        fitting = max(fitting, cache.warmup_committable_blocks - spoken_for // cache.bytes_per_block)
    least = torch.tensor(min(fitting, cache.capacity_blocks))
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, hook("get_world_group")().cpu_group)
    cache.warmup_committable_blocks = int(least)


def limit_torch(device: torch.device, size: int) -> None:
    total = torch.accelerator.get_memory_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), device)
