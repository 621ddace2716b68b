"""An engine's daemon, with all its ranks, as one thing to start and stop."""

import asyncio
import os
import re
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from weightcache.errors import DeviceError
from weightcache_daemon.errors import DaemonError
from weightcache_daemon.interpreter import module_command
from weightcache_daemon.supervisor import processes, tree

# A traceback's last line or argparse's complaint, perhaps after the name of a rank.
_COMPLAINT = re.compile(r"(\(.*?\) |\[rank\d+\]: )?(?P<said>([\w.]+(Error|Exception)|(\S.*: )?error): .+)")
_NO_MEMORY = re.compile(r"out.?of.?memory|not enough memory|free memory|cannot allocate", re.IGNORECASE)
_LONGEST_LINE = 1 << 16


class Process:
    def __init__(self, guard: asyncio.subprocess.Process, output: asyncio.StreamReader, title: str) -> None:
        self._guard = guard
        self._title = title
        # The last is often only the launcher's news of the one before.
        self._complaints: deque[str] = deque(maxlen=2)
        self._ran_out_of_memory = False
        self._ended = asyncio.gather(self._see_out(), self._relay(output))

    async def failure(self) -> None:
        """Raises once it has ended."""
        await asyncio.shield(self._ended)
        raise self.error(f"exited with status {self._guard.returncode}")

    def error(self, what: str) -> DaemonError:
        said = "; ".join(self._complaints) or "see the keeper's log"
        reason = DeviceError.OUT_OF_MEMORY if self._ran_out_of_memory else None
        return DaemonError(f"{self._title}'s daemon {what}: {said}", reason=reason)

    async def stop(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        await asyncio.shield(self._ended)

    async def _see_out(self) -> None:
        await self._guard.wait()
        if self._guard.returncode and self._guard.returncode < 0:  # so it had no time to end its ranks
            await asyncio.to_thread(tree.kill_children)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        partial = b""
        while data := await output.read(_LONGEST_LINE):
            with suppress(OSError):
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            *lines, partial = (partial[-_LONGEST_LINE:] + data).split(b"\n")
            for line in lines:
                if found := _COMPLAINT.match(line[:600].decode(errors="replace")):
                    self._complaints.append(found["said"].strip())
                    self._ran_out_of_memory |= bool(_NO_MEMORY.search(found["said"]))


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
