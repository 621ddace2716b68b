"""Lets an engine fork children from the state that it once had, when it has threads and connections since."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

from weightcache_daemon.process import system, tree

Work = Callable[[Connection], None]


def open_nursery(work: Work) -> Callable[[], Connection]:
    """Each call of the result forks a child that does `work`, and gives a line to it.

    The line closes once the work has ended and all the child's descendants have been killed.
    """
    orders, inbox = multiprocessing.Pipe()
    if not (nursery := os.fork()):
        orders.close()
        _leave_after(lambda: _fork_on_demand(inbox, work))
    inbox.close()

    def fork() -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            send_handle(orders, theirs.fileno(), nursery)
        return ours

    return fork


def _fork_on_demand(inbox: Connection, work: Work) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the engine decides when its children stop
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that its children need no reaping
    with suppress(EOFError):
        while True:
            with Connection(recv_handle(inbox)) as line:
                if not os.fork():
                    inbox.close()
                    _leave_after(lambda: _guard(line, work))


def _guard(line: Connection, work: Work) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    system.adopt_orphans()
    # In a child, as Python's tracker removes shared memory only once the process that started it has gone.
    if not (worker := os.fork()):
        _leave_after(lambda: work(line))
    os.waitpid(worker, 0)
    tree.kill_children()


def _leave_after(task: Callable[[], None]) -> NoReturn:
    """The engine's exit hooks are not this process's."""
    try:
        task()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
