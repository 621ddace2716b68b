"""One rank's KV memory comes in two parts, of which the second goes while another engine is on the GPU."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch

from weightcache.engines.vllm.hooks import allow_rollouts, hook
from weightcache.engines.vllm.takeover.kv import room
from weightcache.protocol.status import format_bytes

log = logging.getLogger("vllm.weightcache")

# Set while another engine is on the GPU, to the numbers of its `Claim`.
_BESIDE_VARIABLE = "WEIGHTCACHE_VLLM_BESIDE"
# Less than any core needs beside its KV cache, and more than it takes before torch can be capped.
_CORE_BYTES = 3 << 30
_OUTSIDE_TORCH_BYTES = 1 << 30


class Fit(NamedTuple):
    """In blocks."""

    now: int
    # With the GPU to itself. Beside another engine, this is only an upper bound.
    alone: int
    # What any core needs beside its KV cache, and what one like this needs when both are at their busiest.
    core: int
    successor: int
    # What it keeps free for its largest step.
    step: int


class Budget(NamedTuple):
    """In bytes."""

    # Free beside the KV cache, for the largest step.
    headroom: int
    # What is to be free, or else torch's, with the GPU to itself.
    allowance: int
    # All that the core has taken at rest, but for its context and its KV cache.
    taken: int


class Claim(NamedTuple):
    """An engine's, in bytes."""

    # The free memory that it counts on.
    headroom: int
    # The most that it holds.
    held: int


def beside() -> Claim | None:
    return Claim(*map(int, text.split())) if (text := os.environ.get(_BESIDE_VARIABLE)) else None


def note_beside(neighbours: Claim | None) -> None:
    """For the cores that start from now on."""
    os.environ[_BESIDE_VARIABLE] = " ".join(map(str, neighbours or ()))


def stay_clear(device: torch.device, spoken_for: int) -> None:
    """Before the load. An engine that needs more than was lent then fails, and its neighbour does not."""
    left = _free(device) - spoken_for - _OUTSIDE_TORCH_BYTES
    room.limit_torch(device, max(torch.accelerator.memory_reserved(device) + left, 0))


def can_change(worker: Any) -> bool:
    runner, buffer = worker.model_runner, worker.model_runner.extensible_kv_cache.buffer
    is_known = {"_committed", "_handles", "_mapped_granules"} <= {*vars(buffer), *vars(buffer._buffer)}
    # That tries the model on every block, as the KV cache gets its size.
    needs_every_block = getattr(runner, "adaptive_verification", None) is not None
    return is_known and allow_rollouts(in_rank=True) and not needs_every_block


def measure(worker: Any, usual: int, with_standby: bool) -> Fit:
    """After the warm-up, where vLLM has found room for `usual` blocks."""
    cache, neighbour = worker.model_runner.extensible_kv_cache, beside()
    standby = room.for_a_standby(worker, cache) if with_standby else 0
    if neighbour and _free(worker.device) > worker.init_free_memory + neighbour.headroom:
        # The neighbour has gone since this rank first looked, which spoils what it has measured.
        worker.worker.init_free_memory, neighbour = _free_alone(worker), None
        usual = room.blocks_without(worker, cache, 0)
        standby = standby and max(standby, _CORE_BYTES + _OUTSIDE_TORCH_BYTES)
    if with_standby:
        log.info("Keeping %s of GPU memory free for a standby", format_bytes(standby))
    if neighbour is None:
        now = alone = room.blocks_without(worker, cache, standby) if with_standby else usual
        promised = cache.physical_bytes_for(now) + standby
    else:
        # Another process may hold some of the GPU for good.
        held = min(_free_alone(worker) - worker.init_free_memory, neighbour.held or _free_alone(worker))
        # The neighbour may have taken its headroom since this rank first looked.
        alone = room.blocks_without(worker, cache, standby - held - neighbour.headroom)
        with mock.patch.object(cache, "blocks_within", wraps=cache.blocks_within) as rounding:
            now = room.blocks_without(worker, cache, neighbour.headroom)  # last, as it also caps torch
        # What is rounded away now must not be lost again when the KV cache grows.
        promised = rounding.call_args.args[0] + neighbour.headroom
    room_for_kv = _free(worker.device) + cache.physical_bytes
    headroom = max(room_for_kv - promised, 0)
    own = torch.accelerator.memory_reserved(worker.device)
    taken = max(worker.init_free_memory - room_for_kv, own)
    worker.weightcache_budget = Budget(headroom, headroom + standby + own, taken)
    # The rest of the headroom is the share of the GPU that the user has left unused.
    step = min(headroom, 2 * max(cache.reserved_headroom_bytes, _OUTSIDE_TORCH_BYTES))
    # A successor keeps room for a step of its own, and all of this core's, though some may be in use.
    successor = max(taken + _OUTSIDE_TORCH_BYTES + 2 * step - standby, 0)
    return Fit(now, alone, *(int(each // cache.bytes_per_block) for each in (_CORE_BYTES, successor, step)))


def _free_alone(worker: Any) -> int:
    """All but the weights."""
    unwanted = worker.init_snapshot.total_memory * (1 - worker.cache_config.resolved_gpu_memory_utilization)
    return int(worker.requested_memory + unwanted)


def claim(worker: Any) -> Claim:
    cache, (headroom, _, taken) = worker.model_runner.extensible_kv_cache, worker.weightcache_budget
    return Claim(int(headroom), int(cache.physical_bytes + taken + headroom + _CORE_BYTES))


def fitting(worker: Any) -> int:
    """How many blocks this rank has room for by now."""
    cache, device = worker.model_runner.extensible_kv_cache, worker.device
    spare = _free(device) + torch.accelerator.memory_reserved(device) - worker.weightcache_budget.allowance
    return int(cache.blocks_within(max(cache.physical_bytes + spare, 0)))


def create(worker: Any, top: int, ends: tuple[int, ...]) -> None:
    for count in ends:
        worker.model_runner.extensible_kv_cache.commit(count, shrink=True)
    extend(worker, top)


def extend(worker: Any, count: int) -> None:
    """vLLM gets views of `count` blocks. As in its warm-up, not all of them need have memory."""
    cache = worker.model_runner.extensible_kv_cache
    with ExitStack() as pretence:
        if cache.num_committed_blocks < count:
            pretence.enter_context(mock.patch.object(cache, "num_committed_blocks", count))
            pretence.enter_context(mock.patch.object(cache.buffer, "_committed", _bytes_of(cache, count)))
        worker.extend_kv_cache(count)


def resize(worker: Any, count: int) -> bool:
    """False if the memory is not there. It shrinks only to the end of a part, and keeps what that holds."""
    cache = worker.model_runner.extensible_kv_cache
    if count < (before := cache.num_committed_blocks):
        _cut(worker, count)
    try:
        cache.commit(count)
    except RuntimeError:
        _cut(worker, before)
    return bool(cache.num_committed_blocks == count)


def _cut(worker: Any, count: int) -> None:
    """vLLM's own way to shrink discards every block."""
    cache, driver = worker.model_runner.extensible_kv_cache, hook("get_vmm_driver")()
    memory, kept = cache.buffer._buffer, _bytes_of(cache, count)
    with torch.inference_mode():
        # A row keeps stale numbers past its end, and a kernel may read ahead.
        for table in worker.model_runner.block_tables.input_block_tables:
            table.masked_fill_(table >= count, 0)
    torch.accelerator.synchronize(worker.device)
    for chunk in list(memory._handles):
        handle, start, size = chunk
        segments = zip(cache.segment_offsets, kept, strict=True)
        if not any(start < offset + length and offset < start + size for offset, length in segments):
            driver.unmap(memory.base_ptr + start, size)
            driver.release(handle)
            memory._handles.remove(chunk)
            granule = memory.granularity
            memory._mapped_granules.difference_update(range(start // granule, (start + size) // granule))
    cache.buffer._committed, cache.num_committed_blocks = kept, count


def _bytes_of(cache: Any, count: int) -> list[int]:
    return [count * each for each in cache.segment_strides]


def _free(device: torch.device) -> int:
    return int(hook("platform").free_device_memory(device))
