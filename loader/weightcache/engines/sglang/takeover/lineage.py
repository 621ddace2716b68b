"""What all the servers of one `weightcache run` share."""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import dataclass
from typing import Any

_MOST_GPUS = 128
# After a crash, SGLang would spend 5 to 65 s on these before it exits.
_DIAGNOSTICS = ("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH")


@dataclass(frozen=True)
class Lineage:
    wants_standby: bool
    # In shared memory, by GPU: the GiB that were free before the load, and that the KV cache was sized from.
    # They are all zero unless the active server has left room for a standby.
    free_before_load: Any
    free_for_kv: Any

    @property
    def has_room(self) -> bool:
        return any(self.free_for_kv)

    def forget_room(self) -> None:
        self.free_for_kv[:] = [0] * _MOST_GPUS


current: Lineage | None = None


def begin(wants_standby: bool) -> None:
    """Before the first server is forked."""
    global current
    current = Lineage(wants_standby, *(multiprocessing.RawArray("d", _MOST_GPUS) for _ in range(2)))
    for name in _DIAGNOSTICS:
        os.environ.setdefault(name, "0")
