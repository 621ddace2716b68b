"""Takes the blocks from some number on out of a scheduler's use, so that their memory can go."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

# Open requests have this long to end by themselves.
_PATIENCE_SECONDS = 10.0


class Tail:
    """It takes a block only once that is free, as vLLM reads a second holder as a shared prefix."""

    def __init__(self, core: Any, blocks: int) -> None:
        self._core, self._start, self._since = core, blocks, 0.0
        # The blocks that requests still hold, by number.
        self._busy: dict[int, Any] = {}
        self._last_writer: list[Any] = []

    def begin_at(self, start: int) -> None:
        pool = self._pool
        if start != self._start:
            self._busy |= {each.block_id: each for each in pool.blocks[start : self._start]}
            returned = [each for each in pool.blocks[self._start : start] if each.block_id not in self._busy]
            self._busy = {number: each for number, each in self._busy.items() if number >= start}
            self._start, self._since, self._last_writer = start, time.monotonic(), []
            pool.free_blocks(returned)
            pool.num_gpu_blocks += len(returned)
        self._take(list(self._busy.values()))
        pool.evict_blocks(set(self._busy))  # or new requests would go on sharing them
        if self._busy:
            pool.free_blocks = self._free_and_take
        else:
            vars(pool).pop("free_blocks", None)

    def is_vacant(self) -> bool:
        """Ask until it is. Requests that stay too long are preempted, one at each call."""
        if not self._busy:
            # A step whose sampling is put off has more to write, though its request may have ended.
            deferred = self._core.deferred_step
            self._last_writer = self._last_writer or [deferred]
            return deferred is None or deferred is not self._last_writer[0]
        scheduler = self._core.scheduler
        is_late = time.monotonic() - self._since > _PATIENCE_SECONDS
        if is_late and (request := next(filter(self._is_in_the_way, scheduler.running), None)):
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        return False

    @property
    def _pool(self) -> Any:
        return self._core.scheduler.kv_cache_manager.block_pool

    def _is_in_the_way(self, request: Any) -> bool:
        groups = self._core.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        return any(max(each, default=0) >= self._start for each in groups)

    def _free_and_take(self, ordered_blocks: Iterable[Any], *arguments: Any, **options: Any) -> None:
        type(self._pool).free_blocks(self._pool, blocks := list(ordered_blocks), *arguments, **options)
        self._take(blocks)

    def _take(self, blocks: Iterable[Any]) -> None:
        free = [each for each in blocks if not each.ref_cnt and self._busy.pop(each.block_id, None)]
        self._pool.touch(free)
        self._pool.evict_blocks({each.block_id for each in free})
        self._pool.num_gpu_blocks -= len(free)  # vLLM works out its usage from this
