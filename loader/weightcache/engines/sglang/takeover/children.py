"""How a server's children start. SGLang spawns them, so they have imported it by the time these run."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from weightcache.engines.sglang.takeover import kv
from weightcache.engines.sglang.takeover.lineage import Lineage
from weightcache.protocol.sockets import FALLBACK_VARIABLE

Run = Callable[..., None]


def after_turn(gate: Connection, run: Run, *given: Any, **named: Any) -> None:
    """The server writes to `gate` at its turn. Closing it would not do, as an image processor forks."""
    wait([gate])
    run(*given, **named)


def with_room(lineage: Lineage, run: Run, *given: Any, **named: Any) -> None:
    kv.leave_room(lineage)
    run(*given, **named)


def as_standby(gate: Connection, lineage: Lineage, run: Run, *given: Any, **named: Any) -> None:
    os.environ.pop(FALLBACK_VARIABLE, None)  # a load from disk would take the active server's memory
    kv.size_as_the_active(lineage)
    kv.hold_back(partial(wait, [gate]))
    run(*given, **named)
