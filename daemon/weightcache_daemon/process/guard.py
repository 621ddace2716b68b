"""The process between the runner and one engine. It adopts that engine's orphans, so they are known apart."""

import os
import signal
import sys
import traceback

from weightcache_daemon.process import system, tree

PASSED_ON = (*system.STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
KILL = signal.SIGRTMIN  # asks a guard to kill its engine
LOOK = signal.SIGRTMIN + 1  # asks it not to wait for the last of an engine that has crashed
_AWAITED = {*PASSED_ON, KILL, LOOK, signal.SIGCHLD}


def fork(signals: system.Signals) -> int:
    """Returns the guard's id in the runner, and 0 in the engine.

    The guard exits with the engine's status, or 128 + N for signal N, once all its descendants have gone,
    or sooner on `LOOK`.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    runner = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        if not (guard := os.fork()):
            _become_guard(runner)
            signals.close()
        return guard
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_guard(runner: int) -> None:
    """Returns only in the engine."""
    try:
        os.setsid()  # a terminal's signals come once, through the runner
        system.adopt_orphans()
        system.die_with_parent(runner, KILL)
        guard = os.getpid()
        if engine := os.fork():
            last = max(map(int, os.listdir("/proc/self/fd")))
            os.closerange(3, last + 1)  # or it would keep the runner's sockets open
            system.kill_group_at_exit(engine)  # as a kill by name takes the runner and the guard at once
            os._exit(_wait_for_end(engine))
        os.setsid()
        system.die_with_parent(guard)
    except BaseException:
        traceback.print_exc()
        os._exit(system.CANNOT_START)


def _wait_for_end(engine: int) -> int:
    while not tree.has_ended(engine):
        number = signal.sigwait(_AWAITED)
        if number == LOOK:
            if (status := tree.dying_status(engine)) and tree.children(engine) == [engine]:
                return status  # the runner adopts what is left of it
        elif number != signal.SIGCHLD:
            os.kill(engine, signal.SIGKILL if number == KILL else number)
    status = system.reap(engine)
    tree.kill_children()
    return status
