"""Starts a builder, follows its reports and reaps it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import FrameSocket, close_all
from weightcache_daemon.builder.job import MAX_REPORT_BYTES, Job
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.keeper.frames import receive
from weightcache_daemon.keeper.state import Shard, State

# Like -m, but the working folder may be a download, so nothing is imported from it. -P needs Python 3.11.
_LAUNCH = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('weightcache_daemon.builder', run_name='__main__')"
)


class Builder:
    def __init__(self, process: asyncio.subprocess.Process, reports: FrameSocket[pb.BuilderReport]) -> None:
        self._process = process
        self._reports = reports

    async def result(self, state: State) -> Shard:
        """Return the shard once the builder has let go of all that it need not keep."""
        while True:
            try:
                report, descriptors = await receive(self._reports)
            except ConnectionError:
                raise await self.death() from None
            match report.WhichOneof("body"):
                case "stage":
                    state.enter(report.stage)
                case "config":
                    state.configure(report.config)
                case "progress":
                    state.advance(report.progress)
                case "failure":
                    raise WeightCacheError(report.failure.message, reason=report.failure.reason)
                case "published":
                    shard = Shard(report.published, descriptors)
                    if not shard.needs_exporter:
                        await self._process.wait()
                    return shard

    async def death(self) -> BuilderError:
        """Wait for the process to end, and describe that as a failure."""
        code = await self._process.wait()
        if code == -signal.SIGKILL:
            return BuilderError("the builder was killed (SIGKILL); check whether memory ran out")
        how = f"exited with status {code}" if code >= 0 else f"died of signal {-code}"
        return BuilderError(f"the builder {how}; see its output")


@contextlib.asynccontextmanager
async def start_builder(job: Job) -> AsyncIterator[Builder]:
    """Takes over the job's offered descriptors."""
    offered = job.offer.descriptors if job.offer else ()
    ours, theirs = socket.socketpair()
    with contextlib.closing(FrameSocket(ours, pb.BuilderReport, MAX_REPORT_BYTES)) as reports:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _LAUNCH, str(theirs.fileno()), job.to_json()),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *offered],
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the keeper to act on
            )
        close_all(offered)
        ours.setblocking(False)
        try:
            yield Builder(process, reports)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _environment() -> dict[str, str]:
    defaults = {
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    if not sys.stderr.isatty():
        defaults["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return {**defaults, **os.environ}
