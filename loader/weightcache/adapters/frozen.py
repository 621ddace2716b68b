"""Keeps ordinary code from writing to shared weights, or from moving them."""

from __future__ import annotations

import faulthandler
import functools
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

import weightcache
from weightcache.accounting import Mapped, shard_of
from weightcache.adapters.slots import Slot, local_part, slots
from weightcache.errors import CacheMissError, SettingsError
from weightcache.protocol import messages as pb

_STANDARD_ERROR = 2


def guard(model: nn.Module) -> None:
    """`load_state_dict` can be called on any part of it."""
    for module in model.modules():
        hooks = (getattr(each, "hook", None) for each in module._load_state_dict_pre_hooks.values())
        if (module._parameters or module._buffers) and _before_load not in hooks:
            module.register_load_state_dict_pre_hook(_before_load)


@functools.cache
def guard_process(device: torch.device) -> None:
    for kind in (torch.Tensor, nn.Parameter):
        ForkingPickler.register(kind, _reduce)
    # It arrives as the receiver's own mapping of the segments, once for each message.
    ForkingPickler.register(
        Mapped, lambda shard: (_attach_again, (shard.folder.path, shard.key.SerializeToString()))
    )
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    if device.type == "cpu" and not faulthandler.is_enabled():
        faulthandler.enable(_STANDARD_ERROR)  # any other write then shows its line; a GPU raises by itself


def _shared_slots(module: nn.Module) -> Iterator[tuple[Slot, Mapped]]:
    for slot in slots(module):
        if shard := shard_of(local_part(slot.tensor)):
            yield slot, shard


def _before_load(module: nn.Module, state: Mapping[str, Any], prefix: str, how: Any, *_: Any) -> None:
    if how.get("assign_to_params_buffers"):
        return
    for slot, shard in _shared_slots(module):
        if slot.module is module and prefix + slot.name in state:
            # A CUDA graph would go on reading the old address.
            _make_private(slot, prefix + slot.name, may_move=slot.tensor.is_cpu and not shard.on_host_tier)


def _on_wrapping(wrapper: nn.Module, name: str, _: nn.Module | None) -> None:
    """peft puts each adapted layer in a wrapper, whose `merge` adds to that layer's weights."""
    if name == "base_layer" and hasattr(type(wrapper), "merge"):
        vars(wrapper)["merge"] = functools.partial(_merge, wrapper)


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    for slot, shard in _shared_slots(wrapper.base_layer):
        _make_private(slot, f"a merged layer's {slot.name}", may_move=not shard.on_host_tier)
    return type(wrapper).merge(wrapper, *args, **kwargs)


def _make_private(slot: Slot, name: str, may_move: bool) -> None:
    if not may_move or hasattr(slot.tensor, "to_local"):
        raise SettingsError(
            f"{name} is shared with other engines, and so is frozen; attach with mode='copy', "
            "or give the keeper --writable for it"
        )
    slot.tensor.data = slot.tensor.detach().clone()


def _attach_again(folder: Path, sent: bytes) -> tuple[torch.Tensor, ...]:
    key = pb.ShardKey.FromString(sent)
    cache = weightcache.attach(folder, component=key.component, rank=key.rank)
    if cache.manifest.key != key:
        raise CacheMissError("the weights that were sent have been replaced since; attach in this process")
    return cache.segments


def _reduce(tensor: torch.Tensor) -> Any:
    """torch would move the sender's weights to new memory, in place."""
    if tensor.layout != torch.strided or tensor.is_nested or not (shard := shard_of(tensor)):
        return reduce_tensor(tensor)
    storage = tensor.untyped_storage()
    index, span = next(each for each in enumerate(shard.spans) if storage.data_ptr() in each[1])
    start = storage.data_ptr() - span.start
    place = index, slice(start, start + storage.nbytes())
    form = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _rebuild, (shard, *place, tensor.dtype, form, isinstance(tensor, nn.Parameter))


def _rebuild(
    segments: tuple[torch.Tensor, ...],
    index: int,
    part: slice,
    dtype: torch.dtype,
    form: Any,
    is_weight: bool,
) -> torch.Tensor:
    tensor = segments[index].new_empty(0, dtype=dtype).set_(segments[index].untyped_storage()[part], *form)
    return nn.Parameter(tensor, requires_grad=False) if is_weight else tensor
