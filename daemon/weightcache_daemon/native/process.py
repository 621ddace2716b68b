"""An engine's daemon, with all its ranks, as one thing to start and stop."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from weightcache_daemon.complaints import LONGEST_LINE, Complaints
from weightcache_daemon.errors import DaemonError
from weightcache_daemon.interpreter import module_command
from weightcache_daemon.supervisor import processes, tree


class Process:
    def __init__(self, guard: asyncio.subprocess.Process, output: asyncio.StreamReader, title: str) -> None:
        self._guard = guard
        self._title = title
        self._complaints = Complaints()
        self._ended = asyncio.gather(self._see_out(), self._relay(output))

    async def failure(self) -> None:
        """Raises once it has ended."""
        await asyncio.shield(self._ended)
        raise self.error(f"exited with status {self._guard.returncode}")

    def error(self, what: str) -> DaemonError:
        return DaemonError(
            f"{self._title}'s daemon {what}: {self._complaints}", reason=self._complaints.reason
        )

    async def stop(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        await asyncio.shield(self._ended)

    async def _see_out(self) -> None:
        await self._guard.wait()
        if self._guard.returncode and self._guard.returncode < 0:  # so it had no time to end its ranks
            await asyncio.to_thread(tree.kill_children)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        while data := await output.read(LONGEST_LINE):
            self._complaints.relay(data)


@asynccontextmanager
async def running(
    title: str, command: Sequence[str], environment: Mapping[str, str]
) -> AsyncIterator[Process]:
    processes.adopt_orphans()
    # A pipe of our own, as asyncio would not tell of the guard's end while a rank held one of its making.
    reader, writer = os.pipe()
    output = asyncio.StreamReader()
    with open(writer, "wb") as into:
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), os.fdopen(reader, "rb")
        )
        guard = await asyncio.create_subprocess_exec(
            *module_command("weightcache_daemon.native.guard", *command),
            env={**os.environ, **environment},
            stdin=asyncio.subprocess.PIPE,
            stdout=into,
            stderr=into,
            start_new_session=True,
        )
    process = Process(guard, output, title)
    try:
        yield process
    finally:
        await process.stop()
