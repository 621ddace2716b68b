"""Every place where a torch module keeps a tensor. `state_dict()` misses some."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Slot:
    name: str
    module: torch.nn.Module
    attribute: str
    tensor: torch.Tensor
    # Parameters and persistent buffers. The rest is working state, which a module may write to.
    is_weight: bool


def slots(model: torch.nn.Module) -> Iterator[Slot]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(tensor, torch.Tensor):
                is_weight = (
                    attribute not in vars(module) and attribute not in module._non_persistent_buffers_set
                )
                yield Slot(f"{prefix}.{attribute}".lstrip("."), module, attribute, tensor, is_weight)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
