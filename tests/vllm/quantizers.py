"""Round-to-nearest quantizers that lay their tensors out as the tools behind published checkpoints do.

Each takes a layer's name and its weight, as outputs by inputs, and gives that layer's tensors by suffix.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
FP4_MAX = 6
GROUP = 128


@dataclass(frozen=True)
class Format:
    quantize: Callable
    config: dict


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def calibrated(name):
    """A bound of 16 to 32 on a layer's inputs. Layers that read the same input agree on it."""
    for twin, first in ("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"):
        name = name.replace(twin, first)
    return 16 + 16 * torch.rand((), generator=seeded(name))


def grouped(weight, size):
    """The weight in groups of inputs, and each group's largest magnitude."""
    groups = weight.float().unflatten(-1, (-1, size))
    return groups, groups.abs().amax(-1, keepdim=True)


def to_fp8(values):
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def to_fp4(groups):
    """E2M1 codes, two to a byte, with the first in the low half."""
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = (torch.bucketize(groups.abs().contiguous(), midpoints) + 8 * (groups < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack(nibbles, order=range(8)):
    """Eight 4-bit values of the last dimension to an int32, from its low end."""
    eights = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def symmetric_int4(weight, dtype):
    groups, largest = grouped(weight, GROUP)
    scales = (largest / 7.5).to(dtype)
    return ((groups / scales).round() + 8).clamp(0, 15).flatten(1), scales[..., 0]


def fp8_per_tensor(name, weight):
    scale = weight.float().abs().max() / FP8_MAX
    return dict(
        weight=to_fp8(weight.float() / scale), weight_scale=scale, input_scale=calibrated(name) / FP8_MAX
    )


def fp8_per_block(name, weight):
    blocks = weight.float().reshape(-1, GROUP, weight.shape[1] // GROUP, GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    return dict(weight=to_fp8(blocks / scales).view(weight.shape), weight_scale_inv=scales[:, 0, :, 0])


def fp8_per_channel(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / FP8_MAX
    return dict(weight=to_fp8(weight.float() / scales), weight_scale=scales)


def int8_per_channel(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    return dict(weight=(weight.float() / scales).round().clamp(-128, 127).to(torch.int8), weight_scale=scales)


def awq(name, weight):
    groups, _ = grouped(weight, GROUP)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).flatten(1)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return dict(qweight=pack(codes.T, order), qzeros=pack(zeros[..., 0].T, order), scales=scales[..., 0].T)


def gptq(name, weight):
    codes, scales = symmetric_int4(weight, torch.float16)
    return dict(
        qweight=pack(codes).T,
        # The format stores each zero point less one.
        qzeros=pack(torch.full(scales.T.shape, 7)),
        scales=scales.T,
        g_idx=torch.arange(weight.shape[1], dtype=torch.int32) // GROUP,
    )


def packed_int4(name, weight):
    codes, scales = symmetric_int4(weight, weight.dtype)
    return dict(weight_packed=pack(codes), weight_scale=scales, weight_shape=torch.tensor(weight.shape))


def modelopt_nvfp4(name, weight):
    groups, largest = grouped(weight, 16)
    # Layers that vLLM fuses must share the outer scale, so it comes from a shared bound, of 0.5 to 1.
    outer = calibrated(f"{name}.weight") / 32 / (FP4_MAX * FP8_MAX)
    scales = to_fp8(largest / FP4_MAX / outer)
    return dict(
        weight=to_fp4(groups / (scales.float() * outer)).flatten(1),
        weight_scale=scales[..., 0],
        weight_scale_2=outer,
        input_scale=calibrated(name) / (FP4_MAX * FP8_MAX),
    )


def packed_nvfp4(name, weight):
    tensors = modelopt_nvfp4(name, weight)
    return dict(
        weight_packed=tensors["weight"],
        weight_scale=tensors["weight_scale"],
        weight_global_scale=1 / tensors["weight_scale_2"].view(1),
        input_global_scale=1 / tensors["input_scale"].view(1),
    )


def mxfp4(weight):
    """Blocks of 32 values, and each block's biased exponent."""
    groups, largest = grouped(weight, 32)
    exponents = (largest / FP4_MAX).log2().ceil()
    return to_fp4(groups / 2**exponents), (exponents[..., 0] + 127).to(torch.uint8)


def packed_mxfp4(name, weight):
    blocks, scales = mxfp4(weight)
    return dict(weight_packed=blocks.flatten(1), weight_scale=scales)


def compressed_tensors(layout, weights, inputs=None):
    """Inputs are quantized like the weights, but for what `inputs` says. Without it they stay as they are."""
    weights = dict(symmetric=True, dynamic=False) | weights
    group = dict(targets=["Linear"], weights=weights, input_activations=inputs and weights | inputs)
    return dict(
        quant_method="compressed-tensors",
        format=layout,
        quantization_status="compressed",
        config_groups=dict(group_0=group),
        ignore=["lm_head", "re:.*mlp.gate$"],
    )


def _w8a8(layout, kind):
    weights = dict(num_bits=8, type=kind, strategy="channel")
    return compressed_tensors(layout, weights, dict(strategy="token", dynamic=True))


def _four_bits(layout, kind, strategy, size, inputs=None):
    return compressed_tensors(layout, dict(num_bits=4, type=kind, strategy=strategy, group_size=size), inputs)


_KEPT = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", modules_to_not_convert=_KEPT)
_FP4 = dict(dynamic=False, num_bits=4, type="float", group_size=16)

FORMATS = {
    "fp8-tensor": Format(
        fp8_per_tensor, dict(quant_method="fp8", activation_scheme="static", ignored_layers=_KEPT)
    ),
    "fp8-block": Format(fp8_per_block, _FP8 | dict(weight_block_size=[GROUP, GROUP])),
    "awq": Format(awq, dict(quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm")),
    "gptq": Format(gptq, dict(quant_method="gptq", bits=4, group_size=GROUP, sym=True, desc_act=False)),
    "ct-int8": Format(int8_per_channel, _w8a8("int-quantized", "int")),
    "ct-fp8": Format(fp8_per_channel, _w8a8("float-quantized", "float")),
    "ct-w4a16": Format(packed_int4, _four_bits("pack-quantized", "int", "group", GROUP)),
    "ct-nvfp4": Format(
        packed_nvfp4, _four_bits("nvfp4-pack-quantized", "float", "tensor_group", 16, dict(dynamic="local"))
    ),
    "ct-mxfp4": Format(packed_mxfp4, _four_bits("mxfp4-pack-quantized", "float", "group", 32)),
    "nvfp4": Format(
        modelopt_nvfp4,
        dict(
            quant_method="modelopt",
            quant_algo="NVFP4",
            producer=dict(name="modelopt", version="0.35.0"),
            config_groups=dict(group_0=dict(targets=["Linear"], weights=_FP4, input_activations=_FP4)),
            ignore=["lm_head", "*.mlp.gate"],
        ),
    ),
}
