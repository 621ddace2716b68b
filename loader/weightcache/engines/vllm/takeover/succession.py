"""Which core comes after one that has died: the standby, or a new one."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prometheus_client import REGISTRY

from weightcache.client.lease import is_replaced
from weightcache.client.restarts import HEAD_START_SECONDS, next_delay
from weightcache.engines.base import Supervision
from weightcache.engines.vllm.server import NO_ROOM
from weightcache.engines.vllm.takeover.cores import Core, CoreDiedError
from weightcache.engines.vllm.takeover.crash_budget import FAILED_START, CrashBudget
from weightcache.engines.vllm.takeover.inside import BEGIN, IS_HEIR, WEIGHTS
from weightcache.engines.vllm.takeover.kv import sizes
from weightcache.engines.vllm.takeover.kv.vault import Vault
from weightcache.engines.vllm.takeover.ledger import Crash
from weightcache.engines.vllm.takeover.metrics import STANDBY_READY
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Cause
from weightcache.tasks import within

log = logging.getLogger("vllm.weightcache")

_PING_SECONDS = 5.0
_ANSWER_SECONDS = 30.0  # for a core that has no requests


class NoSuccessorError(Exception):
    """The server has to start again. Its message says why."""


class CrashLoopError(NoSuccessorError):
    """Another server would fare no better."""


class Succession:
    def __init__(
        self, start: Callable[[bool], Core], supervision: Supervision, model_length: int, vault: Vault
    ) -> None:
        """`start` is told whether the core is to be a standby."""
        self._start, self._supervision, self._model_length = start, supervision, model_length
        self._vault, self._wants_standby = vault, supervision.wants_standby
        if self._wants_standby:
            REGISTRY.register(STANDBY_READY)
        self._origins: list[str | None] = [None]
        # The standby, or the core that is starting.
        self._next: Core | None = None
        self._standbys: asyncio.Task[None] | None = None
        # A standby would keep memory that is to be lent, and could not follow a change of size.
        self._has_room = asyncio.Event()
        if sizes.beside() is None:
            self._has_room.set()
        self._since = time.monotonic()
        self._budget = CrashBudget(supervision.max_crashes)

    async def begin(self, first: Core) -> None:
        with suppress(CoreDiedError):
            self._origins = _origins(await _weights_of(first, None))
            if not await _ask(first, BEGIN, None) and self._wants_standby:
                log.warning("There is no standby: %s", NO_ROOM)
                self._wants_standby = False
        if None in self._origins:
            log.warning("As it has not attached, vLLM has no standby, and restarts as a whole")
        else:
            self._serve_with(None)

    async def after(self, dead: Core, crash: Crash) -> Core:
        if self._standbys:
            self._standbys.cancel()
            self._standbys = None
        if None in self._origins:
            raise NoSuccessorError("its weights were not the cache's")
        self._count(crash, time.monotonic() - self._since)
        if self._next and await self._takes_over(dead, self._next):
            return self._serve_with_next(dead)
        while True:
            await self._discard_next()
            await dead.await_end()  # the next needs its memory
            core = self._next = self._start(False)
            if await self._takes_over(dead, core):
                return self._serve_with_next(dead)
            if core.dead.done():
                log.warning("The next core has ended as it started: %s", core.dead.result())
                self._vault.empty()  # it may have failed for want of that memory
            self._count(FAILED_START, 0)

    async def dismiss_standby(self) -> None:
        self._has_room.clear()
        if self._standbys and (standby := self._next):
            standby.close()
            await standby.await_end()

    def allow_standby(self) -> None:
        self._has_room.set()

    def close(self) -> None:
        """From any thread."""
        if self._standbys:
            with suppress(RuntimeError):  # the loop has been closed
                self._standbys.get_loop().call_soon_threadsafe(self._standbys.cancel)
        if core := self._next:
            core.stop(0)

    async def _hand_over(self, dead: Core, core: Core) -> None:
        """The KV memory has one writer at a time."""
        if await _ask(core, IS_HEIR):
            await dead.await_halt()
        try:
            await _ask(core, BEGIN)
        except CoreDiedError:
            raise
        except Exception:  # vLLM passes on a core's error as a plain Exception
            core.end(Cause.FAILED)
            raise CoreDiedError from None

    def _count(self, crash: Crash, ran_seconds: float) -> None:
        if not self._budget.outlasts(crash, ran_seconds):
            raise CrashLoopError(f"that makes {self._budget.bad_runs} short or fruitless runs in a row")

    def _check(self, client: Any, weights: list[Any]) -> None:
        if _origins(weights) != self._origins:
            raise NoSuccessorError("the next core has other weights")
        if client.vllm_config.model_config.max_model_len < self._model_length:
            raise NoSuccessorError("the next core has room only for a shorter context")

    async def _takes_over(self, dead: Core, core: Core) -> bool:
        """Not if it dies, or has waited through a reload."""
        with suppress(CoreDiedError):
            self._check(await core.client(), weights := await _weights_of(core))
            key = pb.ShardKey.FromString(weights[0][1])
            is_outdated, _ = await asyncio.gather(
                asyncio.to_thread(is_replaced, SocketDir.locate(None), key), self._hand_over(dead, core)
            )
            return not is_outdated
        return False

    def _serve_with_next(self, dead: Core) -> Core:
        assert self._next
        core, self._next = self._next, None
        self._serve_with(dead)
        return core

    async def _discard_next(self) -> None:
        if core := self._next:
            core.close()
            await core.await_end()
        self._next = None

    def _serve_with(self, predecessor: Core | None) -> None:
        self._since = time.monotonic()
        if self._wants_standby:
            self._standbys = asyncio.create_task(self._keep_a_standby(predecessor))

    async def _keep_a_standby(self, predecessor: Core | None) -> None:
        """Its failures never count as crashes, since they must not cost the active core."""
        if predecessor:
            await predecessor.await_end()
        delay = 0.0
        while True:
            await asyncio.sleep(HEAD_START_SECONDS + delay)
            await self._has_room.wait()
            core = self._next = self._start(True)
            with suppress(CoreDiedError):
                await core.client()
            began = time.monotonic()
            if not core.dead.done():
                log.info("A standby is ready")
                with STANDBY_READY.track_inprogress(), suppress(CoreDiedError):
                    while True:
                        await core.while_alive(asyncio.sleep(_PING_SECONDS))
                        await _weights_of(core)
            if self._has_room.is_set():
                delay = next_delay(delay, time.monotonic() - began)
                log.warning("The standby has ended: %s. Another follows in %g s", core.dead.result(), delay)
            await self._discard_next()


async def _weights_of(core: Core, seconds: float | None = _ANSWER_SECONDS) -> list[Any]:
    """For each rank, its checkpoint and its shard's key, or None if it has loaded from disk."""
    return list(await _ask(core, WEIGHTS, seconds))


async def _ask(core: Core, method: str, seconds: float | None = _ANSWER_SECONDS) -> Any:
    call = (await core.client()).call_utility_async(method)
    try:
        return await within(core.while_alive(call), seconds)
    except asyncio.TimeoutError:
        core.end(Cause.HUNG)
        raise CoreDiedError from None


def _origins(weights: list[Any]) -> list[str | None]:
    return [each and each[0] for each in weights]
