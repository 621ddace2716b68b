"""Runs reconciles: one at a time for each cache, again after a failure, and now and then regardless."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from weightcache_operator.decisions.snapshot import CacheKey

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.2
_LAST_RETRY_SECONDS = 15.0
_RESYNC_SECONDS = 60.0
_PARALLEL = 8


class RetryError(Exception):
    """An expected setback, which needs another try and no traceback."""


class Queue:
    def __init__(self, reconcile: Callable[[CacheKey], Awaitable[bool]]) -> None:
        """`reconcile` returns whether anything of the cache is left to look after."""
        self._reconcile = reconcile
        self._wakers: dict[CacheKey, asyncio.Event] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_PARALLEL)

    def add(self, key: CacheKey) -> None:
        if key not in self._wakers:
            self._wakers[key] = asyncio.Event()
            worker = asyncio.create_task(self._work(key))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        self._wakers[key].set()

    async def close(self) -> None:
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)

    async def _work(self, key: CacheKey) -> None:
        waker, backoff = self._wakers[key], _FIRST_RETRY_SECONDS
        while True:
            try:
                async with self._slots:
                    waker.clear()
                    remains = await self._reconcile(key)
            except Exception as error:
                log.warning("%s/%s: %s", *key, error, exc_info=not isinstance(error, RetryError))
                pause, backoff = backoff, min(2 * backoff, _LAST_RETRY_SECONDS)
            else:
                if not remains and not waker.is_set():
                    del self._wakers[key]
                    return
                pause, backoff = _RESYNC_SECONDS, _FIRST_RETRY_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waker.wait(), pause)
