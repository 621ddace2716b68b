"""Importing this does once, and with no GPU, what each start of vLLM would do again."""

import logging
import os
import sys
from importlib import import_module
from typing import Any

from weightcache.engines.vllm import hooks
from weightcache.engines.vllm.hooks import hook

log = logging.getLogger("vllm.weightcache")

# vLLM imports these as it goes. Each only saves time, so a release that lacks one still runs.
_MODULES = {
    "vllm.entrypoints": """
        cli.serve cli.benchmark.main cli.run_batch cli.openai cli.launch cli.collect_env launchers.run_batch
        anthropic.api_router generate.api_router openai.chat_completion.api_router
        openai.completion.api_router openai.responses.api_router serve.instrumentator.metrics
    """,
    "vllm": """
        v1.engine.core v1.engine.async_llm v1.worker.gpu_worker v1.worker.gpu.model_runner
        compilation.backends compilation.piecewise_backend model_executor.models.transformers
        model_executor.layers.quantization.online.base
    """,
    "torch": """
        _dynamo.backends.inductor _inductor.codegen.cuda_combined_scheduling _inductor.codegen.wrapper_fxir
        distributed.tensor.experimental export._trace
    """,
    "transformers": "modeling_layers",
    "sympy": "tensor.tensor",
    "model_hosting_container_standards": "sagemaker",
    "weightcache.engines.vllm": "attaching",
}


def _leave_when_a_core_dies() -> None:
    """The server would notice at its next look, up to 5 s later, and then take seconds to shut down."""
    monitor = hook("monitor_engine_liveness")

    def monitor_and_leave(manager: Any) -> None:
        monitor(manager)
        if manager.failed_proc_name:
            print(f"weightcache: {manager.failed_proc_name} has died", file=sys.stderr, flush=True)
            os._exit(1)

    hook("CoreEngineProcManager").monitor_engine_liveness = monitor_and_leave


def _import_ahead() -> None:
    for name in (f"{package}.{each}" for package, names in _MODULES.items() for each in names.split()):
        try:
            import_module(name)
        except ImportError as error:
            log.warning("Restarts may be slower, as %s cannot be imported ahead: %s", name, error)


hooks.check()
_import_ahead()
_leave_when_a_core_dies()
