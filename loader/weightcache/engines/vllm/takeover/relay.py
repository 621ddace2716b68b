"""Stands where vLLM's API server has the client of its core, and passes its calls to the core of the day."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from weightcache.client import turn
from weightcache.client.lease import tally
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.takeover.adapters import Adapters
from weightcache.engines.vllm.takeover.cores import Core, CoreDiedError
from weightcache.engines.vllm.takeover.inside import EXPECT
from weightcache.engines.vllm.takeover.kv.estate import FIT
from weightcache.engines.vllm.takeover.kv.loan import Standing
from weightcache.engines.vllm.takeover.ledger import Ledger
from weightcache.engines.vllm.takeover.metrics import PAUSES
from weightcache.engines.vllm.takeover.succession import CrashLoopError, NoSuccessorError, Succession
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Cause, Result
from weightcache.tasks import within

log = logging.getLogger("vllm.weightcache")

_QUICK = ("get_", "is_", "list_", "check_", "checkpoint_state")
# Calls that leave nothing in a core which the next would lack. Requests name their adapters themselves.
_HARMLESS = (*_QUICK, "compute_", "reset_", "profile", "save_")
_HARMLESS_ENDING = "_lora_async"
_PING_SECONDS = 1.0
_STOP_SECONDS = 5.0
_SLOW_CALL_TIMEOUTS = 6
_POISON = "this request makes vLLM's core crash"


class Relay:
    def __init__(self, config: Any, first: Core, succession: Succession) -> None:
        self._config, self._succession = config, succession
        self._core, self._client = first, first.ready.result()
        # Routed experts come back in rows that follow the core's own steps.
        self._ledger = Ledger(can_resume_output=not config.aux_output_config.enabled)
        self._adapters = Adapters()
        self._outputs: asyncio.Queue[Any] = asyncio.Queue()
        self._has_core, self._has_news = asyncio.Event(), asyncio.Event()
        self._changed_by: str | None = None
        self._slow_calls = 0
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._task = asyncio.create_task(self._run())

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        return partial(self._call, name) if inspect.iscoroutinefunction(found) else found

    async def add_request_async(self, request: Any) -> None:
        self._check_alive()
        if self._ledger.is_banned(request):
            self._fail([request.request_id], _POISON, False)
        else:
            self._ledger.add(request)
            self._has_news.set()

    async def add_lora_async(self, adapter: Any) -> Any:
        if is_loaded := await self._call("add_lora_async", adapter):
            await self._adapters.note_load(adapter)
        return is_loaded

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for each in request_ids:
            self._ledger.close(each)
        self._has_news.set()
        if self._has_core.is_set():
            await self._client.abort_requests_async(request_ids)

    async def fit(self, is_crowded: bool) -> Standing:
        if is_crowded:
            await self._succession.dismiss_standby()
        standing = Standing(*await self._pass("call_utility_async", FIT, is_crowded))
        if not (standing.is_small or (is_crowded and standing.can_lend)):
            self._succession.allow_standby()
        return standing

    async def get_output_async(self) -> Any:
        if (outputs := await self._outputs.get()) is None:
            raise hook("EngineDeadError")()
        return outputs

    def shutdown(self, timeout: float | None = None) -> None:
        """From any thread. Open requests have until the timeout."""
        if not self.resources.stop_requested:
            self.resources.stop_requested = True
            self._succession.close()
            seconds = hook("shutdown_seconds")(self._config.shutdown_timeout, timeout)
            self._core.stop(_STOP_SECONDS if seconds is None else seconds)
            self.resources.engine_dead = True
            with suppress(RuntimeError):  # the loop has been closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _check_alive(self) -> None:
        if self.resources.engine_dead:
            raise hook("EngineDeadError")()

    async def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        if not (name.startswith(_HARMLESS) or name.endswith(_HARMLESS_ENDING)):
            self._changed_by = name.removesuffix("_async")
        return await self._pass(name, *arguments, **options)

    async def _pass(self, name: str, *arguments: Any, **options: Any) -> Any:
        for _ in range(2):
            while not self._has_core.is_set() or self._core.dead.done():
                self._check_alive()
                await (asyncio.sleep(0.01) if self._has_core.is_set() else self._has_core.wait())
            with suppress(CoreDiedError):
                call = partial(getattr(self._client, name), *arguments, **options)
                return await self._core.while_alive(call() if name.startswith(_QUICK) else self._slowly(call))
        raise RuntimeError(f"two of vLLM's cores have died in {name}")

    async def _slowly(self, call: Callable[[], Awaitable[Any]]) -> Any:
        await self._client.is_scheduler_paused_async()  # or the call would excuse a core that already hangs
        self._slow_calls += 1
        try:
            return await call()
        finally:
            self._slow_calls -= 1

    async def _run(self) -> None:
        try:
            await self._succession.begin(self._core)
            while await self._serve():
                with PAUSES.time():
                    await self._replace()
        except NoSuccessorError as error:
            is_final = isinstance(error, CrashLoopError)
            log.error("vLLM %s, as %s", "stops" if is_final else "restarts as a whole", error)
            self._fail(list(self._ledger.entries), f"vLLM's core has died, and {error}", True)
            if is_final:
                turn.give_up()
        except Exception:
            log.exception("vLLM restarts as a whole")
            self._fail(list(self._ledger.entries), "vLLM's core could not be replaced", True)
        finally:
            self.resources.engine_dead = True
            self._core.close()
            self._has_core.set()
            self._outputs.put_nowait(None)
            if not self.resources.stop_requested:
                os.kill(os.getpid(), signal.SIGTERM)  # the server would look only every few seconds

    async def _serve(self) -> bool:
        """Until the core dies. Says whether another is wanted."""
        self._has_core.set()
        tasks = [asyncio.create_task(work()) for work in (self._send, self._receive, self._watch)]
        try:
            await self._core.while_alive(next(asyncio.as_completed(tasks)))
        except CoreDiedError:
            self._has_core.clear()
            self._core.close()
        finally:
            for task in tasks:
                task.cancel()
        return not self.resources.stop_requested

    async def _replace(self) -> None:
        cause, began = self._core.dead.result(), time.monotonic()
        log.warning("The core has died: %s. Open requests: %d", cause, len(self._ledger.entries))
        tally(SocketDir.locate(None), Result.RESTART, cause)
        if self._changed_by:
            raise NoSuccessorError(f"the next would lack what {self._changed_by} did")
        crash = self._ledger.crash()
        self._adapters.forget_core()
        self._fail(crash.guilty, _POISON, False)
        self._fail(crash.unresumable, "vLLM's core has died, and this kind of request cannot go on", True)
        seconds = hook("environment").VLLM_ENGINE_READY_TIMEOUT_S
        try:
            self._core = await within(self._succession.after(self._core, crash), seconds)
        except asyncio.TimeoutError:
            raise NoSuccessorError(f"no other has started in {seconds} s") from None
        self._client = self._core.ready.result()
        log.info("Another core has taken over, after %.3f s", time.monotonic() - began)

    async def _send(self) -> None:
        while True:
            self._has_news.clear()
            due = self._ledger.take_due()
            if resumed := {request.request_id: entry.tokens for entry, request in due if entry.is_resumed}:
                await self._client.call_utility_async(EXPECT, resumed)
            for entry, request in due:
                if request.lora_request and (obstacle := await self._adapters.admit(entry)):
                    self._fail([request.request_id], obstacle, True)
                if self._ledger.entries.get(request.request_id) is entry:  # it may have been aborted since
                    self._ledger.note_sent(entry, request)
                    await self._send_one(request)
            await self._has_news.wait()

    async def _send_one(self, request: Any) -> None:
        try:
            await self._client.add_request_async(request)
        except hook("EngineDeadError"):
            raise
        except Exception as error:  # it cannot be encoded
            self._fail([request.request_id], f"vLLM cannot pass this request to its core: {error}", False)

    async def _receive(self) -> None:
        ledger, aborted, queued = self._ledger, hook("FinishReason").ABORT, hook("EventType").QUEUED
        while True:
            step = await self._client.get_output_async()
            # A core that is sent SIGTERM would end every answer where it stands.
            if any(each.finish_reason == aborted for each in step.outputs) and self._aborts_by_itself(step):
                self._core.end(Cause.EXITED)
                raise CoreDiedError
            for output in step.outputs:
                entry = ledger.note(output.request_id, output.new_token_ids, output.finished)
                if output.events and entry and entry.is_resumed:  # or its time in the queue would be negative
                    output.events = [each for each in output.events if each.type != queued]
            self._outputs.put_nowait(step)
            if ledger.has_due:
                self._has_news.set()

    def _aborts_by_itself(self, step: Any) -> bool:
        ended = (self._ledger.entries.get(each.request_id) for each in step.outputs if each.finished)
        is_unasked = any(entry and not entry.request.resumable for entry in ended)
        return is_unasked and not (self._changed_by or self.resources.stop_requested)

    async def _watch(self) -> None:
        """A core answers between its steps. A call, such as one that writes a profile, can take longer."""
        seconds, timeouts = hook("environment").VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, 0
        while True:
            await asyncio.sleep(_PING_SECONDS)
            try:
                await within(self._client.is_scheduler_paused_async(), seconds)
                timeouts = 0
            except asyncio.TimeoutError:
                timeouts += 1
                if not self._slow_calls or timeouts == _SLOW_CALL_TIMEOUTS:
                    self._core.end(Cause.HUNG)
            except Exception as error:
                log.debug("The core is shutting down: %s", error)

    def _fail(self, request_ids: Iterable[str], message: str, can_retry: bool) -> None:
        error, outputs = hook("RequestError")("engine_crashed", message, can_retry), []
        for each in request_ids:
            log.error("Request %r fails: %s", each, message)
            self._ledger.close(each)
            outputs.append(hook("Output")(each, [], finish_reason=hook("FinishReason").ERROR, error=error))
        self._has_news.set()
        if outputs:
            self._outputs.put_nowait(hook("Outputs")(outputs=outputs))
