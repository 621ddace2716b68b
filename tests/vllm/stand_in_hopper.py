"""A stand-in for an H100, under which vLLM's real loading code runs on CPU tensors.

vLLM selects the quant methods, kernels and MoE back ends that it would there. The compiled ops that loading
calls are replaced: their results have the real shape and type and follow from every input value, but the
repacked layouts are not the real ones, so no forward pass can run.

The `mxfp4-experts` and `mamba-hybrid` cases need Triton to be installed, and `multimodal` needs torchvision.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
import types
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.vllm.quantizers import FP8_MAX, to_fp8

ENVIRONMENT = dict(
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
)
COMPILED = [
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
]
# What is selected must not depend on which of these happen to be installed.
ABSENT = ["flashinfer", "deep_gemm", "vllm.third_party.deep_gemm", "cutlass", "humming", "tilelang"]
PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    is_integrated=False,
)


def marlin_repack(weight, size_k, size_n, bits, *_):
    return weight.flatten().flip(0).view(size_k // 16, size_n * bits // 2)


def machete_prepack(weight, *_):
    return weight.flip(0).contiguous()


def static_fp8(output, values, scale, group_shape=None):
    output.copy_(to_fp8(values.float() / scale))


def dynamic_fp8(output, values, scale):
    scale.copy_(values.float().abs().max() / FP8_MAX)
    static_fp8(output, values, scale)


def per_token_fp8(output, values, scale, bound):
    scale.copy_(values.float().abs().amax(-1, keepdim=True) / FP8_MAX)
    static_fp8(output, values, scale)


OPS = dict(
    gptq_marlin_repack=marlin_repack,
    awq_marlin_repack=marlin_repack,
    machete_prepack_B=machete_prepack,
    static_scaled_fp8_quant=static_fp8,
    dynamic_scaled_fp8_quant=dynamic_fp8,
    dynamic_per_token_scaled_fp8_quant=per_token_fp8,
    cutlass_scaled_mm_supports_fp8=lambda capability: True,
    cutlass_scaled_mm_supports_block_fp8=lambda capability: True,
    cutlass_group_gemm_supported=lambda capability: True,
    cutlass_scaled_mm_supports_fp4=lambda capability: False,
    mxfp4_experts_quant_supported=lambda capability: False,
)


def declare_ops():
    """Declare every op of vLLM's library, which cannot be loaded here: vLLM looks many up on import."""
    library = (Path(find_spec("vllm").origin).parent / "_C_stable_libtorch.abi3.so").read_bytes()
    for arrow in re.finditer(rb"\) ?-> ?(\(|Tensor|bool|int|str)", library):
        text = library[library.rfind(b"\0", 0, arrow.start()) + 1 : library.find(b"\0", arrow.start())]
        name, signature = text.decode().split("(", 1)
        torch.library.define(f"_C::{name}", f"({signature}")
        if name in OPS:
            torch.library.impl(f"_C::{name}", "CompositeExplicitAutograd", OPS[name])


@functools.cache
def install():
    """Make vLLM take this process for one with an H100. Call it before anything imports vLLM."""
    # With no device visible, vLLM keeps Triton although it finds no driver.
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="")
    declare_ops()
    sys.modules.update(dict.fromkeys(ABSENT))
    for name in COMPILED:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__spec__ = ModuleSpec(name, None)
    torch.cuda.get_device_properties = lambda device=None: PROPERTIES
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.Stream = torch.cuda.Event = types.SimpleNamespace
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.max_memory_allocated = lambda device=None: 0
    if find_spec("triton"):
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        # The layout of MXFP4 experts follows Triton's target.
        driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Hopper(NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        device_count = classmethod(lambda cls: 1)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = Hopper()

    from vllm.model_executor.models import registry

    # A child process would not have the stand-in.
    registry._run_in_subprocess = lambda inspect: inspect()


@contextlib.contextmanager
def loading(model_folder, arguments=()):
    """Give the config of `vllm serve model_folder *arguments`, with all set up that `get_model` needs."""
    install()
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.worker import workspace

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--lora-modules", nargs="+")
    parsed = parser.parse_args(["--model", str(model_folder), *arguments])
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    with tempfile.TemporaryDirectory() as store, set_current_vllm_config(config):
        try:
            parallel_state.init_distributed_environment(1, 0, f"file://{store}/store", 0, "gloo")
            parallel_state.ensure_model_parallel_initialized(1, 1)
            workspace.init_workspace_manager(torch.device("cpu"))
            yield config
        finally:
            workspace.reset_workspace_manager()
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
