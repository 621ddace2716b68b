"""Which engine is active, and when another is forked."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from weightcache.client.restarts import (
    HEAD_START_SECONDS,
    LONG_RUN_SECONDS,
    Restart,
    next_delay,
    starts_again,
)
from weightcache_daemon.process import guard, system, tree
from weightcache_daemon.process.channel import Channel, Listeners

log = logging.getLogger(__name__)

_LONGEST_START_SECONDS = 3600.0  # some layouts, such as Ray's with several API servers, report none


class Forked(NamedTuple):
    """What `Runner.run` returns in an engine."""

    channel: socket.socket
    is_standby: bool


@dataclass
class _Engine:
    guard: int
    channel: Channel
    since: float = field(default_factory=time.monotonic)


class Runner:
    def __init__(
        self,
        policy: str,
        max_crashes: int,
        wants_standby: bool,
        on_start: Callable[[], None] = lambda: None,
        on_failure: Callable[[], None] = lambda: None,
        on_restart: Callable[[], None] = lambda: None,
        reports_start: bool = False,
    ) -> None:
        """`on_start` is called after the first fork, and `on_failure` once a failure leaves no engine."""
        self._on_restart = on_restart
        self._on_start: Callable[[], None] | None = on_start
        self._on_failure = on_failure
        self._policy = policy
        self._max_crashes = max_crashes
        self._wants_standby = wants_standby
        self._reports_start = reports_start
        self._signals = system.Signals(guard.PASSED_ON)
        self._listeners = Listeners()
        self._helpers = set(tree.children())  # started by preloaded modules
        self._active: _Engine | None = None
        self._standby: _Engine | None = None
        self._standby_due: float | None = None
        self._standby_delay = 0.0
        self._crashes = 0
        self._is_stopping = False
        self._status = 0

    def run(self) -> int | Forked:
        """In the runner, returns the last active engine's status."""
        system.adopt_orphans()
        while self._active or not self._is_stopping:
            if self._active and self._seconds_to_standby() != 0:
                self._attend(self._active)
                continue
            try:
                if forked := self._fork():
                    return forked
            except OSError as error:
                log.error("Cannot fork: %s", error.strerror)
                (self._end_standby if self._active else self._end_active)(system.CANNOT_START, 0.0)
        if self._standby:
            system.reap(self._standby.guard)
        tree.kill_children()
        return self._status

    def _attend(self, active: _Engine) -> None:
        for number in self._signals.wait(self._seconds_to_standby(), active.channel.descriptors()):
            if number in system.STOP_SIGNALS:
                self._stop()
            os.kill(active.guard, number)
        active.channel.answer()
        if active.channel.lost_witness():
            os.kill(active.guard, guard.LOOK)
        # Until a script has shown that it waits, a second copy of it might not.
        is_wanted = self._wants_standby and active.channel.has_awaited_turn
        if is_wanted and not self._standby and self._standby_due is None:
            self._standby_due = time.monotonic() + HEAD_START_SECONDS
        if self._is_stopping:
            self._listeners.close()  # so that the engine's own close turns new clients away
        for pid in system.ended_children():
            self._reap(pid)

    def _seconds_to_standby(self) -> float | None:
        if self._standby_due is None or self._is_stopping:
            return None
        return max(0.0, self._standby_due - time.monotonic())

    def _fork(self) -> Forked | None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (pid := guard.fork(self._signals)):
            ours.close()
            self._listeners.close()
            if self._active:
                self._active.channel.close()
            return Forked(theirs, is_standby=self._active is not None)
        theirs.close()
        if on_start := self._on_start:
            self._on_start = None
            on_start()
        engine = _Engine(pid, Channel(ours, self._listeners))
        if self._active:
            self._standby = engine
        else:
            self._active = engine
        self._standby_due = None
        return None

    def _reap(self, pid: int) -> None:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = system.reap(pid)
        self._helpers.discard(pid)
        engines = {each.guard: each for each in (self._active, self._standby) if each}
        if not (engine := engines.pop(pid, None)):
            return
        # A guard that has failed or been killed leaves us what it held.
        if status == system.CANNOT_START or (ended and ended.si_code != os.CLD_EXITED):
            tree.kill_children(sparing={*self._helpers, *engines})
        engine.channel.close()
        seconds = time.monotonic() - engine.since
        if engine is self._active:
            if self._reports_start:
                seconds = time.monotonic() - (engine.channel.started or engine.since + _LONGEST_START_SECONDS)
            if engine.channel.has_given_up:
                self._policy, status = Restart.NEVER, status or 1
            self._end_active(status, seconds)
        else:
            self._end_standby(status, seconds)

    def _end_active(self, status: int, seconds: float) -> None:
        self._active, self._status = None, status
        self._listeners.reset()
        self._crashes = self._crashes + 1 if seconds < LONG_RUN_SECONDS else 0
        is_wanted = starts_again(self._policy, status)
        goes_on = is_wanted and self._crashes < self._max_crashes
        if status and not (self._is_stopping or (goes_on and self._standby)):
            self._on_failure()
        if self._is_stopping or not is_wanted:
            self._stop()
        elif self._crashes >= self._max_crashes:
            log.error("The engine ended with status %d; giving up after %d short runs", status, self._crashes)
            self._stop()
        elif self._standby:
            self._active, self._standby = self._standby, None
            self._active.since = time.monotonic()
            log.info("The engine ended with status %d; the standby takes over", status)
            self._on_restart()
        else:
            log.info("The engine ended with status %d; forking another", status)
            self._on_restart()

    def _end_standby(self, status: int, seconds: float) -> None:
        """Never counts as a crash: a standby that does not fit must not cost the active engine."""
        self._standby, self._standby_delay = None, next_delay(self._standby_delay, seconds)
        self._standby_due = time.monotonic() + self._standby_delay
        if not self._is_stopping:
            log.warning(
                "The standby ended with status %d; forking another in %g s", status, self._standby_delay
            )

    def _stop(self) -> None:
        self._is_stopping = True
        if self._standby:
            os.kill(self._standby.guard, guard.KILL)
