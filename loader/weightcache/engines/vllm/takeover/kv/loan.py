"""A core lends the second part of its KV memory while another engine is on its GPUs, and takes it back."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from weightcache.engines.vllm.takeover.kv import journal, ranks, sizes
from weightcache.engines.vllm.takeover.kv.tail import Tail
from weightcache.errors import SettingsError

log = logging.getLogger("vllm.weightcache")

NO_ROOM = "NoRoom"
# An engine that has ended has freed its memory by then.
_FREEING_SECONDS = 30.0


class Parts(NamedTuple):
    """In blocks."""

    # What the scheduler knows of, with memory or not.
    top: int
    # Where each part that has memory ends.
    ends: tuple[int, ...]
    # Another engine could do nothing with less.
    least_loan: int = 0

    @classmethod
    def choose(cls, fits: list[sizes.Fit], top: int, concurrency: float | None) -> Parts:
        """Either engine must have room for a request of the greatest length."""
        request = math.ceil(top / concurrency) + 1 if concurrency else top
        least_loan = request + max(each.core for each in fits)
        first = max(min(top // 2, top - request - max(each.successor for each in fits)), request)
        if sizes.beside() is None:
            return cls(top, (first, top) if top - first >= least_loan else (top,), least_loan)
        if (now := min(each.now for each in fits)) < request:
            raise SettingsError(
                f"the engine on this GPU has left room for {now} blocks of KV cache, and the longest request "
                f"needs {request}; lower --max-model-len, or stop that engine first",
                reason=NO_ROOM,
            )
        # It can never lend what it takes now, and its own successor may need more than it did.
        modest = max(now - max(each.step for each in fits), request)
        return cls(top, (min(modest, first, top),), least_loan)

    @property
    def is_small(self) -> bool:
        return len(self.ends) == 1 and self.ends[0] < self.top


class Standing(NamedTuple):
    is_small: bool
    # Or has done so.
    can_lend: bool
    headroom_bytes: int
    held_bytes: int


class Loan:
    def __init__(self, core: Any, parts: Parts, record: Callable[[Parts], None]) -> None:
        """`record` tells later cores, which must never hear of a part that has no memory."""
        self.parts, self._core, self._record = parts, core, record
        self._in_ranks = core.model_executor.collective_rpc
        self._tail, self._last_room, self._rose_at = Tail(core, parts.top), 0, 0.0
        if parts.ends[-1] < parts.top:  # the scheduler is yet to be made
            core.add_request = self._add_first_request

    def fit(self, is_crowded: bool) -> Standing:
        """Goes one step towards the size that is right."""
        if self.parts.is_small:
            self._resize(self.parts.ends[0])  # a core may have died between the record and the change
            if is_crowded:
                self._last_room = 0
            else:
                self._grow()
        elif is_crowded and self._can_lend():
            self._shrink()
        if not is_crowded:
            self._tail.begin_at(self.parts.ends[-1])
        headroom, held = map(max, zip(*self._in_ranks(sizes.claim), strict=True))
        return Standing(self.parts.is_small, self.parts.is_small or self._can_lend(), headroom, held)

    def _add_first_request(self, *arguments: Any) -> None:
        self._tail.begin_at(self.parts.ends[-1])
        del self._core.add_request
        self._core.add_request(*arguments)

    def _can_lend(self) -> bool:
        ends = self.parts.ends
        is_enough = len(ends) > 1 and ends[1] - ends[0] >= self.parts.least_loan
        return is_enough and journal.has_plain_blocks(self._core.scheduler)

    def _shrink(self) -> None:
        kept, size = self.parts.ends
        self._tail.begin_at(kept)
        if self._tail.is_vacant():
            began = time.monotonic()
            self._change((kept,))
            self._resize(kept)
            counts = size - kept, size, time.monotonic() - began
            log.info("Lent %d of the KV cache's %d blocks to another engine, in %.3f s", *counts)

    def _grow(self) -> None:
        began, top, (kept,) = time.monotonic(), self.parts.top, self.parts.ends
        size = min(top, *self._in_ranks(sizes.fitting))
        is_rising, self._last_room = self._last_room < size < top, size
        if is_rising:
            self._rose_at = began
        # It grows only once, so it waits until all of the other engine's memory is free.
        is_little = 3 * (size - kept) < top - kept and began - self._rose_at < _FREEING_SECONDS
        if is_rising or is_little or size <= kept:
            return
        self._last_room = 0
        if not self._resize(size):
            self._resize(kept)
            return
        self._change((kept, size))
        seconds = time.monotonic() - began
        log.info("The KV cache has grown from %d to %d blocks, in %.3f s", kept, size, seconds)

    def _resize(self, count: int) -> bool:
        return all(self._in_ranks(ranks.resize, args=(count,)))

    def _change(self, ends: tuple[int, ...]) -> None:
        self.parts = self.parts._replace(ends=ends)
        self._record(self.parts)
