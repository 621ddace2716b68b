"""One builder process: starts it, gives it orders and reaps it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable, Sequence

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_MANIFEST_FRAME, FrameSocket
from weightcache_daemon.builder.orders import MARK_VARIABLE, tunables
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.keeper.frames import receive, send
from weightcache_daemon.process import system
from weightcache_daemon.process.spawning import spawn_connected

log = logging.getLogger(__name__)


class Builder:
    def __init__(
        self, process: asyncio.subprocess.Process, frames: FrameSocket[pb.BuilderReport], mark: str
    ) -> None:
        self.pid = process.pid
        self.mark = mark
        self._process = process
        self._frames = frames
        self.dismissed = False
        # The shards whose memory it owns.
        self.exported: set[object] = set()
        self._lock = asyncio.Lock()
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(self._hang_up)

    @classmethod
    async def start(cls) -> Builder:
        mark = uuid.uuid4().hex
        try:
            environment = _environment() | {MARK_VARIABLE: mark}
            process, ours = await spawn_connected("weightcache_daemon.builder", environment)
        except OSError as error:
            raise BuilderError(f"cannot start a builder: {error.strerror}; check the limits") from None
        return cls(process, FrameSocket(ours, pb.BuilderReport, MAX_MANIFEST_FRAME), mark)

    async def ask(
        self,
        order: pb.BuilderOrder,
        descriptors: Sequence[int] = (),
        on_news: Callable[[pb.BuilderReport], None] = lambda report: None,
    ) -> tuple[pb.BuilderReport, tuple[int, ...]]:
        """The report that ends the order. `on_news` gets the stages and the progress before it."""
        async with self._lock:
            try:
                await send(self._frames, order, descriptors)
                while True:
                    report, received = await receive(self._frames)
                    if report.HasField("failure"):
                        raise WeightCacheError(report.failure.message, reason=report.failure.reason)
                    if report.HasField("note"):
                        log.info("%s", report.note)
                    elif report.WhichOneof("body") in ("stage", "done_bytes", "progress"):
                        on_news(report)
                    else:
                        return report, received
            except ConnectionError:
                raise await self.death() from None

    async def death(self) -> BuilderError:
        """Wait for the process to end, and describe that as a failure."""
        code = await self._process.wait()
        if code == -signal.SIGKILL:
            return BuilderError("the builder was killed (SIGKILL); check whether memory ran out")
        if code == -signal.SIGBUS:
            return BuilderError(
                "the builder died of SIGBUS, as it does when a file gets shorter or cannot be read; try again"
            )
        return BuilderError(f"the builder {system.describe_end(code)}; see its output")

    def _hang_up(self, _: object) -> None:
        """A child that it has forked may hold its end of the socket open."""
        with contextlib.suppress(OSError):
            self._frames.socket.shutdown(socket.SHUT_RDWR)

    def dismiss(self) -> None:
        """Kill it and its children: the kernel frees everything, sooner than torch's teardown would."""
        if not self.dismissed:
            self.dismissed = True
            system.kill_group(self._process.pid)
            self._frames.close()


def _environment() -> dict[str, str]:
    defaults = {
        "FLASHINFER_LOGGING_LEVEL": "warning",
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    if not sys.stderr.isatty():
        defaults["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return {**defaults, **os.environ, **tunables()}
