"""One command, through all its runs."""

import logging
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from weightcache.client.restarts import Restart, next_delay, starts_again
from weightcache_daemon.process import system

log = logging.getLogger(__name__)

_STRAY_SECONDS = 10.0  # a process that is stuck in the driver may never go


class Child:
    def __init__(
        self, name: str, command: Sequence[str], policy: str, environment: Mapping[str, str]
    ) -> None:
        self._name = name
        self._command = command
        self._policy = policy
        self._environment = environment
        # Of its last run, with 128 + N for signal N.
        self.status = 0
        self._process: subprocess.Popen[bytes] | None = None
        # The last run's group, until its members have gone and given their memory back.
        self._strays: int | None = None
        self._due: float | None = 0.0
        self._started = self._ended = self._delay = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_over(self) -> bool:
        return self._process is None and self._strays is None and self._due is None

    @property
    def deadline(self) -> float | None:
        """When `advance` is needed even if no signal comes."""
        return self._ended + _STRAY_SECONDS if self._strays else self._due

    def start(self) -> None:
        self._started, self._due = time.monotonic(), None
        self._process = system.spawn(self._command, self._environment)

    def advance(self) -> None:
        now = time.monotonic()
        if self._strays:
            if system.has_children(self._strays) and now < self._ended + _STRAY_SECONDS:
                return
            self._strays = None
        if self._due is not None and now >= self._due:
            try:
                self.start()
            except OSError as error:
                self._end(system.CANNOT_START, f"cannot be started ({error.strerror})")

    def reap(self) -> None:
        assert self._process
        system.kill_group(self._process.pid)
        code, self._strays, self._process = self._process.wait(), self._process.pid, None
        self._end(system.shell_status(code), system.describe_end(code))

    def stop(self, number: int) -> None:
        """Pass the signal on, and never start again."""
        self._policy, self._due = Restart.NEVER, None
        if self._process:
            with suppress(PermissionError):
                os.kill(self._process.pid, number)  # Popen's own method might reap it

    def _end(self, status: int, how: str) -> None:
        self.status, self._ended = status, time.monotonic()
        if starts_again(self._policy, status):
            self._delay = next_delay(self._delay, self._ended - self._started)
            self._due = self._ended + self._delay
            log.info("The %s %s; starting it again in %g s", self._name, how, self._delay)
