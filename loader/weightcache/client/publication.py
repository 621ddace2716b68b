"""What a custom engine is given in the builder, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightcache.errors import InvalidModelError
from weightcache.protocol.fingerprint import Traits
from weightcache.protocol.manifest import ITEM_BYTES

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class BuildRequest:
    """What a custom engine's function is given, once for each rank and again for each reload and `verify`."""

    # The checkpoint's folder or file.
    path: Path
    # Its tensors, on the host and read only when they are used.
    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    config: Mapping[str, Any] | None
    # What --dtype asks for.
    dtype: torch.dtype | None
    rank: int
    ranks: int
    # Where the weights will be.
    device: torch.device


@dataclass(frozen=True)
class Publication:
    """What `publish` returns."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    # Patterns for the names of tensors that the engine writes to.
    writable: tuple[str, ...]
    # The names of those that are no weights, and so are taken to be written to.
    working: frozenset[str]
    traits: Traits
    engine_data: Mapping[str, str]


def publish(
    module: torch.nn.Module | Mapping[str, torch.Tensor],
    *,
    writable: Iterable[str] = (),
    traits: Traits | None = None,
    engine_data: Mapping[str, str] | None = None,
) -> Publication:
    """Describe a loaded module, for a custom engine's function to return. Copies no host tensor.

    It keeps parameters, buffers and plain tensor attributes, with their ties, views and strides, and refuses
    sparse tensors and subclasses that wrap others. Keep no reference to a tensor on a GPU.

    Engines get private copies of the tensors that match `writable`. `traits` are the choices that shaped the
    tensors, which `attach(wanted=...)` can then check. `engine_data` reaches engines as
    `cache.manifest.engine_data`.
    """
    import torch

    from weightcache.memory.slots import local_part, slots

    if isinstance(module, torch.nn.Module):
        # A plain attribute can stay on the meta device through any load.
        found = [each for each in slots(module) if not (each.tensor.is_meta and each.is_attribute)]
        tensors = {slot.name: slot.tensor for slot in found}
        working = frozenset(slot.name for slot in found if not slot.is_weight)
    elif isinstance(module, Mapping) and all(isinstance(each, torch.Tensor) for each in module.values()):
        tensors, working = dict(module), frozenset()
    else:
        raise InvalidModelError(f"publish takes a module or a dict of tensors, not a {type(module).__name__}")
    if not tensors:
        raise InvalidModelError("there is no tensor to publish; return the loaded module or its tensors")
    moved: dict[int, torch.UntypedStorage] = {}
    return Publication(
        {name: _on_host(_plain(name, local_part(each)), moved) for name, each in tensors.items()},
        (writable,) if isinstance(writable, str) else tuple(writable),
        working,
        traits or Traits(),
        dict(engine_data or {}),
    )


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    import torch

    from weightcache.memory.slots import dtype_name

    if tensor.is_meta:
        raise InvalidModelError(f"{name} is on the meta device; load it before publishing")
    wraps_others = hasattr(tensor, "__tensor_flatten__")
    if wraps_others or tensor.layout != torch.strided or dtype_name(tensor.dtype) not in ITEM_BYTES:
        raise InvalidModelError(
            f"{name} is a {type(tensor).__name__} of {tensor.dtype} and {tensor.layout}, which is not one "
            "block of plain values; publish its parts"
        )
    return tensor.detach().resolve_conj().resolve_neg()


def _on_host(tensor: torch.Tensor, moved: dict[int, torch.UntypedStorage]) -> torch.Tensor:
    """Frees the GPU for the segments. Moves whole storages, which keeps ties and views."""
    import torch

    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in moved:
        moved[storage.data_ptr()] = storage.cpu()
    blank = torch.empty(0, dtype=tensor.dtype)
    return blank.set_(moved[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
