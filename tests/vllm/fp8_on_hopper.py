"""A worker extension that gives an H100 FlashInfer's FP8 product, which vLLM keeps for later GPUs."""

from vllm.model_executor.kernels.linear import FlashInferFp8LinearKernel

FlashInferFp8LinearKernel.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))


class Extension:
    pass
