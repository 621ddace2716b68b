"""Reads and fills every place where a torch module keeps a tensor. `state_dict()` misses some."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightcache.errors import CacheMissError

# On a rank's share that waits in host memory: the blank DTensor that it is a part of.
_WHOLE = "_weightcache_whole"


@dataclass(frozen=True)
class Slot:
    name: str
    module: torch.nn.Module
    attribute: str
    tensor: torch.Tensor

    @property
    def is_attribute(self) -> bool:
        return self.attribute in vars(self.module)

    @property
    def is_weight(self) -> bool:
        """Parameters and persistent buffers. The rest is working state, which a module may write to."""
        return not self.is_attribute and self.attribute not in self.module._non_persistent_buffers_set


def slots(model: torch.nn.Module) -> Iterator[Slot]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(tensor, torch.Tensor):
                yield Slot(f"{prefix}.{attribute}".lstrip("."), module, attribute, tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of a DTensor. Any other tensor is whole."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def assign(
    model: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor],
    *,
    trainable: bool,
    waits: Callable[[torch.Tensor], object] | None = None,
) -> None:
    """Replace each of the model's tensors, or none.

    A tensor that `waits` in host memory is not made a DTensor yet, as that would move it to the GPU for good.
    """
    parameters: dict[tuple[Any, ...], torch.Tensor] = {}
    chosen = []
    for slot in sorted(slots(model), key=lambda slot: not slot.is_weight):  # a miss names a weight first
        tensor = tensors.get(slot.name)
        if tensor is None and slot.is_attribute:
            continue  # a plain attribute that a load from disk leaves unset too
        shape = local_part(slot.tensor).shape
        if tensor is None or (slot.is_weight and tensor.shape != shape):
            raise CacheMissError(
                f"{type(model).__name__} needs {slot.name} of shape {list(shape)}, and the cache has "
                f"{'none' if tensor is None else list(tensor.shape)}"
            )
        tie = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        whole = getattr(slot.tensor, _WHOLE, slot.tensor)
        is_deferred = hasattr(whole, "to_local") and waits and waits(tensor)
        tensor = tensor.detach() if is_deferred else sharded_like(whole, tensor)
        if isinstance(slot.tensor, torch.nn.Parameter):
            learns = trainable and slot.tensor.requires_grad and tensor.is_floating_point()
            tensor = parameters.setdefault(tie, torch.nn.Parameter(tensor, requires_grad=learns))
        if is_deferred:
            vars(tensor).setdefault(_WHOLE, whole)
        chosen.append((slot, tensor))
    for slot, tensor in chosen:
        setattr(slot.module, slot.attribute, tensor)


def add_missing(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Set the attributes and buffers that only a load creates."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        if path in modules and getattr(modules[path], attribute, None) is None:
            is_parameter = attribute in modules[path]._parameters
            setattr(modules[path], attribute, torch.nn.Parameter(tensor, False) if is_parameter else tensor)


def sharded_like(blank: Any, local: torch.Tensor) -> torch.Tensor:
    blank = getattr(blank, _WHOLE, blank)
    if not hasattr(blank, "to_local"):
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, blank.device_mesh, blank.placements, run_check=False, shape=blank.shape, stride=blank.stride()
    )


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
