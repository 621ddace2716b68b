"""Sends a module's linear layers through tuned kernels."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from weightcache.adapters import flashinfer
from weightcache.adapters.flashinfer import Kernel
from weightcache.offload import HOOK


def reroute(model: torch.nn.Module, token_counts: Iterable[int], runs_on: torch.device | None = None) -> int:
    """Returns how many layers it has changed. `runs_on` is where the weights of the host tier go."""
    by_shape: dict[tuple[object, ...], dict[int, Kernel]] = {}
    changed = 0
    for layer in model.modules():
        if not (isinstance(layer, torch.nn.Linear) and _is_plain(layer)):
            continue
        shape = layer.weight.shape, layer.weight.device, layer.bias is None
        if shape not in by_shape:
            by_shape[shape] = _kernels(layer, token_counts, runs_on if HOOK in vars(layer) else None)
        if by_shape[shape]:
            layer.forward = partial(_forward, layer, by_shape[shape])  # type: ignore[method-assign]
            changed += 1
    return changed


def _is_plain(layer: torch.nn.Linear) -> bool:
    """Not a shard, and not a layer whose forward a subclass or a library has replaced."""
    own = vars(layer).get("forward")
    return (
        inspect.unwrap(type(layer).forward) is torch.nn.Linear.forward
        and (own is None or getattr(own, "func", None) is _forward)
        and type(layer.weight.data) is torch.Tensor
        and layer.weight.dtype == torch.bfloat16
        and layer.weight.is_contiguous()
    )


@torch.no_grad()
def _kernels(
    layer: torch.nn.Linear, token_counts: Iterable[int], device: torch.device | None
) -> dict[int, Kernel]:
    weight = layer.weight.to(device)
    bias = None if layer.bias is None else layer.bias.to(device)
    with flashinfer.working_on(weight.device):
        found = {
            count: flashinfer.tuned_kernel(weight.new_zeros(count, weight.shape[1]), weight, bias)
            for count in token_counts
        }
    return {count: kernel for count, kernel in found.items() if kernel}


def _forward(layer: torch.nn.Linear, kernels: Mapping[int, Kernel], input: torch.Tensor) -> torch.Tensor:
    """torch takes all that the kernel was not tuned for, and raises its own errors."""
    weight, bias = layer.weight, layer.bias
    kernel = kernels.get(input.numel() // weight.shape[1])
    if (
        kernel is None
        or torch.compiler.is_compiling()
        or input.shape[-1] != weight.shape[1]
        or not (input.dtype == weight.dtype == torch.bfloat16 and input.device == weight.device)
        or torch.is_autocast_enabled(input.device.type)
        or (
            torch.is_grad_enabled()
            and any(at is not None and at.requires_grad for at in (input, weight, bias))
        )
        or not input.is_contiguous()
        or input.data_ptr() % 256  # cuBLASLt's choices assume that
    ):
        return torch.nn.functional.linear(input, weight, bias)
    rows = input.detach().view(-1, weight.shape[1])
    out = kernel(rows, weight.detach(), bias if bias is None else bias.detach())
    return out.view(*input.shape[:-1], -1)
