"""How an engine wants to hold the weights: arguments and environment, checked in one place."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from weightcache.errors import SettingsError
from weightcache.protocol.sockets import LOSS_VARIABLE, TIMEOUT_VARIABLE

log = logging.getLogger("weightcache")

Mode = Literal["share", "copy"]
OnLoss = Literal["exit", "continue"] | Callable[[], object]
LOSS_EXIT_STATUS = 75  # EX_TEMPFAIL


@dataclass(frozen=True)
class AttachOptions:
    copy: bool
    release: bool
    # For memory that dies with its keeper.
    on_loss: Callable[[], object] | None
    timeout: float | None

    @classmethod
    def resolve(
        cls, mode: Mode, release: bool, on_loss: OnLoss | None, timeout: float | None
    ) -> AttachOptions:
        if mode not in ("share", "copy"):
            raise SettingsError(f"mode is 'share' or 'copy', not {mode!r}")
        if release and mode != "copy":
            raise SettingsError("release=True frees the cached weights, so it needs mode='copy'")
        return cls(mode == "copy", release, _policy(on_loss), timeout_seconds(timeout))


def _policy(on_loss: OnLoss | None) -> Callable[[], object] | None:
    if callable(on_loss):
        return on_loss
    given = on_loss or os.environ.get(LOSS_VARIABLE) or "exit"
    if given not in ("exit", "continue"):
        raise SettingsError(f"on_loss and {LOSS_VARIABLE} take 'exit' or 'continue', not {given!r}")
    return _exit if given == "exit" else None


def _exit() -> None:
    log.critical("exiting, as ipc memory is undefined once its keeper has gone; vmm memory would outlive it")
    os._exit(LOSS_EXIT_STATUS)  # at once: no other thread may answer from those weights


def timeout_seconds(timeout: float | None) -> float | None:
    given = os.environ.get(TIMEOUT_VARIABLE) or None if timeout is None else timeout
    if given is None:
        return None
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise SettingsError(f"timeout and {TIMEOUT_VARIABLE} take a number of seconds, not {given!r}")
    return seconds
