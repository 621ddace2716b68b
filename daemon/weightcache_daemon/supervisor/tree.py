"""One child and all its descendants, for a process that has adopted orphans and has no other children."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from weightcache_daemon.supervisor import processes


def see_out(child: subprocess.Popen[bytes], signals: processes.Signals, stop: Callable[[int], None]) -> int:
    """Its status, with 128 + N for signal N, once nothing is left of it. `stop` gets our signals."""
    while not _has_ended(child):
        for number in signals.wait(None):
            stop(number)
    processes.kill_group(child.pid)
    code = child.wait()
    kill_children()
    return 128 - code if code < 0 else code


def kill_children() -> None:
    """And so every descendant, as each becomes ours when its parent dies."""
    while strays := _children():
        for pid in strays:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    for pid in processes.ended_children():
        if pid == child.pid:
            return True
        os.waitpid(pid, 0)
    return False


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found
