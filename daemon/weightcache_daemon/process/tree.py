"""One child and all its descendants, for a process that has adopted orphans and has no other children."""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

from weightcache_daemon.process import system

_PARENT, _FLAGS, _EXIT_CODE = 1, 6, 49  # in /proc/PID/stat, after the name
_PF_EXITING = 4
_TRACKER_SECONDS = 2.0


def kill_children(sparing: Collection[int] = ()) -> None:
    """And so every descendant, as each becomes ours when its parent dies."""
    spared = set(sparing)
    while strays := {*children()} - spared:
        if not (doomed := {pid for pid in strays if not _is_tracker(pid)}):
            _await_trackers(doomed := strays)
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except (PermissionError, ProcessLookupError):  # it has become another user, or has gone
                spared.add(pid)
        for pid in doomed - spared:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _is_tracker(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b"multiprocessing.resource_tracker" in file.read()
    return False


def _await_trackers(pids: Collection[int]) -> None:
    """Once the others have died, Python's tracker removes their shared memory, and exits."""
    deadline = time.monotonic() + _TRACKER_SECONDS
    while any(map(_is_tracker, pids)) and time.monotonic() < deadline:
        time.sleep(0.002)


def has_ended(child: int) -> bool:
    """Reaps any other child that has."""
    for pid in system.ended_children():
        if pid == child:
            return True
        os.waitpid(pid, 0)
    return False


def children(*others: int) -> list[int]:
    """Ours, and those of the `others`, which are among ours."""
    if not system.has_children():  # the usual case, which a restart should not wait for
        return []
    parents, found = {os.getpid(), *others}, []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            if int(_stat(pid)[_PARENT]) in parents:
                found.append(pid)
    return found


def dying_status(pid: int) -> int | None:
    """That of a process whose threads have all begun to exit. It reads as 0 where the kernel hides it."""
    with suppress(OSError, IndexError):
        if all(map(_is_exiting, map(int, os.listdir(f"/proc/{pid}/task")))):
            return system.shell_status(os.waitstatus_to_exitcode(int(_stat(pid)[_EXIT_CODE])))
    return None


def _is_exiting(thread: int) -> bool:
    try:
        return bool(int(_stat(f"{thread}/task/{thread}")[_FLAGS]) & _PF_EXITING)
    except (FileNotFoundError, ProcessLookupError):
        return True


def _stat(entry: int | str) -> list[bytes]:
    with open(f"/proc/{entry}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()
