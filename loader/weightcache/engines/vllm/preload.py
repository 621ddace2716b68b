"""Importing this readies a process to fork vLLM's servers."""

import os
import sys
from typing import Any

from weightcache.engines.vllm import hooks
from weightcache.engines.vllm.hooks import hook


def _leave_when_a_core_dies() -> None:
    """For a server that cannot outlive it. That would notice up to 5 s later, and take more to shut down."""
    monitor = hook("monitor_engine_liveness")

    def monitor_and_leave(manager: Any) -> None:
        monitor(manager)
        if manager.failed_proc_name:
            print(f"weightcache: {manager.failed_proc_name} has died", file=sys.stderr, flush=True)
            os._exit(1)

    hook("CoreEngineProcManager").monitor_engine_liveness = monitor_and_leave


hooks.check(for_restarts=True)
_leave_when_a_core_dies()
