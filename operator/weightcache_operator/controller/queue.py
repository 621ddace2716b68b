"""Runs reconciles: one at a time for each cache, again after a failure, and now and then regardless."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable

from weightcache.tasks import cancel, within
from weightcache_operator import metrics
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.kube import ApiError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.2
_LAST_RETRY_SECONDS = 15.0
RESYNC_SECONDS = 300.0
_LISTING_SECONDS = 1.0
_PARALLEL = 8


class Queue:
    def __init__(
        self, reconcile: Callable[[CacheKey], Awaitable[float | None]], permit: Callable[[], Awaitable[None]]
    ) -> None:
        """`reconcile` returns how soon to look again, or None once nothing is left. Each awaits `permit`."""
        self._reconcile = reconcile
        self._permit = permit
        self._wakers: dict[CacheKey, asyncio.Event] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_PARALLEL)
        self._after_listing: asyncio.TimerHandle | None = None

    def add(self, key: CacheKey) -> None:
        if key not in self._wakers:
            self._wakers[key] = asyncio.Event()
            worker = asyncio.create_task(self._work(key))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        self._wakers[key].set()

    def add_all(self) -> None:
        for waker in self._wakers.values():
            waker.set()

    def note_listing(self) -> None:
        """A watch has started afresh. What went during its gap sends no event, so look at everything."""
        if self._after_listing:
            self._after_listing.cancel()
        self._after_listing = asyncio.get_running_loop().call_later(_LISTING_SECONDS, self.add_all)

    async def close(self) -> None:
        await cancel(*self._workers)

    async def _work(self, key: CacheKey) -> None:
        waker, backoff = self._wakers[key], _FIRST_RETRY_SECONDS
        while True:
            try:
                async with self._slots:
                    await self._permit()
                    waker.clear()
                    with metrics.RECONCILE_SECONDS.time():
                        again = await self._reconcile(key)
            except Exception as error:
                metrics.RECONCILES.labels("error").inc()
                log.warning("%s/%s: %s", *key, error, exc_info=not isinstance(error, ApiError))
                pause, backoff = backoff, min(2 * backoff, _LAST_RETRY_SECONDS)
            else:
                metrics.RECONCILES.labels("ok").inc()
                if again is None and not waker.is_set():
                    del self._wakers[key]
                    return
                # Spread out, or caches that were listed together would always come round together.
                pause = min(again or 0, RESYNC_SECONDS * random.uniform(0.75, 1))
                backoff = _FIRST_RETRY_SECONDS
            with contextlib.suppress(TimeoutError):
                await within(waker.wait(), pause)
