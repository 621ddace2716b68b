"""An engine's daemon, with all its ranks, as one thing to start and stop."""

import asyncio
import os
import re
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from weightcache_daemon.errors import DaemonError
from weightcache_daemon.launch import module_command

# A traceback's last line or argparse's complaint, perhaps after the name of a rank.
_COMPLAINT = re.compile(r"(\(.*?\) |\[rank\d+\]: )?(?P<said>([\w.]+(Error|Exception)|(\S.*: )?error): .+)")
_LONGEST_LINE = 1 << 16


class Process:
    def __init__(self, guard: asyncio.subprocess.Process, title: str) -> None:
        self._guard = guard
        self._title = title
        # The last is often only the launcher's news of the one before.
        self._complaints: deque[str] = deque(maxlen=2)
        self._relay = asyncio.create_task(self._relay_output())

    async def failure(self) -> None:
        """Raises once it has ended."""
        await asyncio.shield(self._relay)
        raise self.error(f"exited with status {await self._guard.wait()}")

    def error(self, what: str) -> DaemonError:
        said = "; ".join(self._complaints) or "see the keeper's log"
        is_full = "out of memory" in said.lower()
        return DaemonError(
            f"{self._title}'s daemon {what}: {said}", reason="OutOfMemory" if is_full else None
        )

    async def stop(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        await self._guard.wait()
        await self._relay

    async def _relay_output(self) -> None:
        assert self._guard.stdout
        partial = b""
        while data := await self._guard.stdout.read(_LONGEST_LINE):
            with suppress(OSError):
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            *lines, partial = (partial[-_LONGEST_LINE:] + data).split(b"\n")
            for line in lines:
                if found := _COMPLAINT.match(line[:600].decode(errors="replace")):
                    self._complaints.append(found["said"].strip())


@asynccontextmanager
async def running(
    title: str, command: Sequence[str], environment: Mapping[str, str]
) -> AsyncIterator[Process]:
    guard = await asyncio.create_subprocess_exec(
        *module_command("weightcache_daemon.native.guard", *command),
        env={**os.environ, **environment},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    process = Process(guard, title)
    try:
        yield process
    finally:
        await process.stop()
