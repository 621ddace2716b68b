"""What we ask of the kernel: process groups, orphans and signals."""

import ctypes
import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

CANNOT_START = 127  # as in a shell
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """As PID 1 does anyway."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)


def kill_group_at_exit(group: int) -> None:
    """Even after SIGKILL: the kernel closes one end of this pipe first, and signals the other's owner."""
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def spawn(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """As the leader of a group of its own. It dies with us, or nothing would ever free its memory."""
    in_child = partial(die_with_parent, os.getpid())
    return subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=in_child)


def ended_children() -> Iterator[int]:
    """The caller reaps each. Until then its id, which is also its group's, cannot be reused."""
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, _PEEK):
            yield ended.si_pid


def shell_status(code: int) -> int:
    """As in a shell, 128 + N for signal N."""
    return 128 - code if code < 0 else code


def describe_end(code: int) -> str:
    return f"died of signal {-code}" if code < 0 else f"exited with status {code}"


def reap(pid: int) -> int:
    return shell_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def has_children(group: int = 0) -> bool:
    """In that group, or in any."""
    try:
        os.waitid(os.P_PGID if group else os.P_ALL, group, _PEEK)
    except ChildProcessError:
        return False
    return True


class Signals:
    """Arrive through a pipe, so that none is lost between a check and a wait."""

    def __init__(self, numbers: Sequence[int] = STOP_SIGNALS) -> None:
        self._numbers = numbers
        self._pipe, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._before = {each: signal.signal(each, lambda *_: None) for each in (*numbers, signal.SIGCHLD)}

    def wait(self, seconds: float | None, readers: Sequence[int] = ()) -> list[int]:
        """Until any signal, such as a child's end, or input for a reader. Returns those of `numbers`."""
        if self._pipe not in select.select([self._pipe, *readers], [], [], seconds)[0]:
            return []
        return [number for number in os.read(self._pipe, 4096) if number in self._numbers]

    def close(self) -> None:
        """Put the earlier handlers back."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._pipe)
        os.close(self._writer)
