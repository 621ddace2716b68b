"""The supervisor's life: run the children, then stop the engine and after it the keeper."""

import os
import signal
import time
from collections.abc import Mapping, Sequence

from weightcache.client.restarts import Restart
from weightcache.errors import SettingsError
from weightcache_daemon.process import system
from weightcache_daemon.process.child import Child


def run(
    keeper_command: Sequence[str], engine_command: Sequence[str], policy: str, environment: Mapping[str, str]
) -> int:
    """Returns the engine's last status, or 0 if there is no engine."""
    signals = system.Signals()
    system.adopt_orphans()
    keeper = Child("keeper", keeper_command, Restart.ALWAYS, environment)
    if not engine_command:
        _supervise_until_end(keeper, [keeper], signals)
        return 0

    engine = Child("engine", engine_command, policy, environment)
    try:
        engine.start()
    except OSError as error:
        raise SettingsError(
            f"cannot start {engine_command[0]!r}: {error.strerror}; "
            "after `--` give a program and its arguments, as no shell reads them"
        ) from None
    _supervise_until_end(engine, [engine, keeper], signals)
    keeper.stop(signal.SIGTERM)
    _supervise_until_end(keeper, [keeper], signals)
    return engine.status


def _supervise_until_end(leading: Child, children: Sequence[Child], signals: system.Signals) -> None:
    """Look after all the children until the leading one, which gets our signals, has ended for good."""
    while not leading.is_over:
        deadlines = [child.deadline for child in children if child.deadline is not None]
        for number in signals.wait(max(0.0, min(deadlines) - time.monotonic()) if deadlines else None):
            leading.stop(number)
        for pid in system.ended_children():
            if ended := next((child for child in children if child.pid == pid), None):
                ended.reap()
            else:
                os.waitpid(pid, 0)
        for child in children:
            child.advance()
