"""One child and all its descendants, for a process that has adopted orphans and has no other children."""

import os
import signal
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from weightcache_daemon.supervisor import processes


def see_out(child: subprocess.Popen[bytes], signals: processes.Signals, stop: Callable[[int], None]) -> int:
    """Its status, with 128 + N for signal N, once nothing is left of it. `stop` gets our signals."""
    while not has_ended(child.pid):
        for number in signals.wait(None):
            stop(number)
    processes.kill_group(child.pid)
    code = child.wait()
    kill_children()
    return processes.status_of(code)


def kill_children(sparing: Collection[int] = ()) -> None:
    """And so every descendant, as each becomes ours when its parent dies."""
    spared = set(sparing)
    while strays := [pid for pid in children() if pid not in spared]:
        for pid in strays:
            try:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            except PermissionError:  # it has become another user
                spared.add(pid)


def has_ended(child: int) -> bool:
    """Reaps any other child that has."""
    for pid in processes.ended_children():
        if pid == child:
            return True
        os.waitpid(pid, 0)
    return False


def children() -> list[int]:
    if not processes.has_children():  # the usual case, which a restart should not wait for
        return []
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found
