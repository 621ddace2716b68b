"""Importing this does once, and with no GPU, what each start of vLLM would do again."""

import os
import sys
from importlib import import_module
from typing import Any

from weightcache.engines.vllm import hooks
from weightcache.engines.vllm.hooks import hook

_MODULES = [
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.openai",
    "vllm.v1.engine.core",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.compilation.backends",
    "vllm.model_executor.models.transformers",
    "weightcache.engines.vllm.attaching",
]


def _leave_when_a_core_dies() -> None:
    """The server would notice at its next look, up to 5 s later, and then take seconds to shut down."""
    monitor = hook("monitor_engine_liveness")

    def monitor_and_leave(manager: Any) -> None:
        monitor(manager)
        if manager.failed_proc_name:
            print(f"weightcache: {manager.failed_proc_name} has died", file=sys.stderr, flush=True)
            os._exit(1)

    hook("CoreEngineProcManager").monitor_engine_liveness = monitor_and_leave


for _name in _MODULES:
    import_module(_name)
hooks.check()
_leave_when_a_core_dies()
