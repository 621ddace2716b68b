"""What each start of vLLM would import again. None is needed, so a release that lacks one still runs."""

from importlib.util import find_spec

_MODULES = {
    "vllm.entrypoints": """
        cli.serve cli.benchmark.main cli.run_batch cli.openai cli.launch cli.collect_env launchers.run_batch
        anthropic.api_router generate.api_router openai.chat_completion.api_router
        openai.completion.api_router openai.responses.api_router serve.instrumentator.metrics
    """,
    "vllm": """
        v1.engine.core v1.engine.async_llm v1.worker.gpu_worker v1.worker.gpu.model_runner
        model_executor.models.transformers model_executor.layers.quantization.online.base
    """,
    "torch": """
        _dynamo.backends.inductor _inductor.compile_fx _inductor.codegen.cuda_combined_scheduling
        _inductor.codegen.wrapper_fxir distributed.tensor.experimental export._trace
    """,
    "transformers": "modeling_layers",
    "sympy": "tensor.tensor",
    "model_hosting_container_standards": "sagemaker",
    "weightcache.engines": "ranks.source vllm.load",
}
# These import FlashInfer where it is installed, and that initialises CUDA.
_COMPILER = ["vllm.compilation.backends", "vllm.compilation.piecewise_backend"]


def ahead() -> list[str]:
    names = [f"{package}.{each}" for package, names in _MODULES.items() for each in names.split()]
    return names if find_spec("flashinfer") else [*names, *_COMPILER]
