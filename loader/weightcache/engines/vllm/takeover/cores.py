"""One core, as its API server sees it, and the process that starts it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import multiprocessing.connection
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.takeover.kv.sizes import beside, note_beside
from weightcache.protocol.status import Cause

T = TypeVar("T")
_READY = "ready"
_EXIT_SECONDS = 5.0


class CoreDiedError(Exception):
    pass


class Core:
    def __init__(self, line: Connection, is_standby: bool, connect: Callable[[dict[str, str]], Any]) -> None:
        """`line` leads to `launch`. `connect` makes vLLM's own client for the core's sockets."""
        self._line, self._connect = line, connect
        self._folder = tempfile.mkdtemp(prefix="", dir=hook("environment").VLLM_RPC_BASE_PATH)
        self._lock = threading.Lock()
        # Its client, the cause of its death, the end of its work on the GPU, and of its last process.
        self.ready: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.dead: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._halted: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.gone: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ready, self._dead, self._gone = map(asyncio.wrap_future, (self.ready, self.dead, self.gone))
        self._send((self._folder, is_standby, beside()))
        threading.Thread(target=self._follow, name="weightcache-core", daemon=True).start()

    async def client(self) -> Any:
        return await self.while_alive(asyncio.shield(self._ready))

    async def while_alive(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._dead], return_when=asyncio.FIRST_COMPLETED)
            if task.done() and not task.cancelled():
                return task.result()
        except hook("EngineDeadError"):
            self.end(Cause.FAILED)
        finally:
            task.cancel()
        raise CoreDiedError

    async def await_halt(self) -> None:
        """A core that no longer answers may still have kernels running."""
        halted = asyncio.wrap_future(self._halted)
        await asyncio.wait([halted, self._gone], return_when=asyncio.FIRST_COMPLETED)

    async def await_end(self) -> None:
        await asyncio.shield(self._gone)

    def stop(self, seconds: float) -> None:
        self._send(signal.SIGTERM)
        concurrent.futures.wait([self.gone], seconds)
        self.end(Cause.EXITED)
        concurrent.futures.wait([self.gone], _EXIT_SECONDS)

    def end(self, cause: str) -> None:
        """The first cause stands."""
        with suppress(concurrent.futures.InvalidStateError):
            self.dead.set_result(cause)
        self._send(signal.SIGKILL)

    def close(self) -> None:
        self.end(Cause.EXITED)
        self._ready.add_done_callback(lambda ready: ready.result().shutdown())

    def _send(self, order: object) -> None:
        with self._lock, suppress(OSError):
            self._line.send(order)

    def _follow(self) -> None:
        with suppress(EOFError, OSError):
            while (word := self._line.recv()) == _READY:
                # The client would wait for minutes if the core died just now.
                threading.Thread(target=self._greet, name="weightcache-client", daemon=True).start()
            self.end(Cause.of(word))
            self._halted.set_result(self._line.recv())
            self._line.recv()
        self.end(Cause.KILLED)
        with self._lock:
            self._line.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self.gone.set_result(None)

    def _greet(self) -> None:
        try:
            self.ready.set_result(self._connect(_addresses(self._folder)))
        finally:
            if not self.ready.done():
                self.end(Cause.FAILED)


def launch(config: Any, executor: type, collect_stats: bool, line: Connection) -> None:
    """Starts a core as vLLM does, passes signals on to it, and reports its start, exit code and halt."""
    folder, is_standby, neighbours = line.recv()
    note_beside(neighbours)
    os.environ["VLLM_RPC_BASE_PATH"] = folder
    if is_standby:  # its fallback would take the active core's memory
        config.load_config.model_loader_extra_config = {}
    inputs, outputs = ([each] for each in _addresses(folder).values())
    addresses = hook("EngineZmqAddresses")(inputs=inputs, outputs=outputs)
    core = None
    try:
        with hook("launch_core_engines")(config, executor, collect_stats, addresses) as started:
            (core,) = started.engine_manager.processes
            threading.Thread(target=_pass_signals, args=[line, core], daemon=True).start()
        line.send(_READY)
    except RuntimeError:
        # A core that has ended has logged the cause.
        if not (core and multiprocessing.connection.wait([core.sentinel], 0)):
            raise
    assert core
    core.join()
    line.send(core.exitcode)
    # Any fork of the core that lives on holds the sentinel open, and may hold its GPU context too.
    is_alone = config.parallel_config.distributed_executor_backend == "uni"
    if is_alone and multiprocessing.connection.wait([core.sentinel], 0):
        line.send(None)


def _pass_signals(line: Connection, core: Any) -> None:
    with suppress(EOFError, OSError):
        while True:
            (core.terminate if line.recv() == signal.SIGTERM else core.kill)()
    core.kill()


def _addresses(folder: str) -> dict[str, str]:
    return {f"{way}_address": f"ipc://{folder}/{way}" for way in ("input", "output")}
