"""Tells an engine that is broken from requests that crash it."""

from __future__ import annotations

from weightcache.client.restarts import LONG_RUN_SECONDS
from weightcache.engines.vllm.takeover.ledger import Crash

FAILED_START = Crash([], [], had_requests=False, has_served=False)
# A broken engine makes every request look guilty.
_EXCUSES = 3


class CrashBudget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.bad_runs = 0
        self._verdicts = 0

    def outlasts(self, crash: Crash, ran_seconds: float) -> bool:
        if crash.has_served and self._verdicts:  # so it was those requests, and not the engine
            self.bad_runs = self._verdicts = 0
        is_bad = ran_seconds < LONG_RUN_SECONDS or (crash.had_requests and not crash.has_served)
        self.bad_runs = self.bad_runs + 1 if is_bad else 0
        self._verdicts += bool(crash.guilty)
        return self.bad_runs < self._limit or (bool(crash.guilty) and self._verdicts <= _EXCUSES)
