"""Keeps ordinary code from writing to shared weights, or from moving them."""

from __future__ import annotations

import faulthandler
import functools
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import weightcache
from weightcache.client.accounting import Mapped, shard_of
from weightcache.errors import CacheMissError, SettingsError
from weightcache.memory.slots import local_part
from weightcache.protocol import messages as pb

_STANDARD_ERROR = 2
_load: Any = nn.Module._load_from_state_dict
_share: Any = torch.Tensor.share_memory_


@functools.cache
def guard_process(device: torch.device) -> None:
    """Hooks on each module would be saved with it, so two of torch's methods are wrapped for all."""
    for kind in (torch.Tensor, nn.Parameter):
        ForkingPickler.register(kind, _reduce)
    # It arrives as the receiver's own mapping of the segments, once for each message.
    ForkingPickler.register(
        Mapped, lambda shard: (_attach_again, (shard.folder.path, shard.key.SerializeToString()))
    )
    nn.Module._load_from_state_dict = _load_privately  # type: ignore[method-assign, assignment]
    torch.Tensor.share_memory_ = _share_once  # type: ignore[method-assign]
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    register_optimizer_step_pre_hook(_before_step)
    if device.type == "cpu" and not faulthandler.is_enabled():
        faulthandler.enable(_STANDARD_ERROR)  # any other write then shows its line; a GPU raises by itself


def _shard_of(tensor: torch.Tensor | None) -> Mapped | None:
    """Of any tensor at all: many kinds have no address to ask for."""
    if tensor is None or type(tensor := local_part(tensor)) not in (torch.Tensor, nn.Parameter):
        return None
    return shard_of(tensor) if tensor.layout == torch.strided and not tensor.is_nested else None


def _load_privately(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    prefix: str,
    local_metadata: Any,
    *more: Any,
    **named: Any,
) -> Any:
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        is_written = prefix + name in state_dict and not local_metadata.get("assign_to_params_buffers")
        if is_written and tensor is not None and (shard := _shard_of(tensor)):
            # A CUDA graph would go on reading the old address.
            _make_private(tensor, prefix + name, may_move=tensor.is_cpu and not shard.on_host_tier)
    return _load(module, state_dict, prefix, local_metadata, *more, **named)


def _share_once(tensor: torch.Tensor) -> Any:
    return tensor if _shard_of(tensor) else _share(tensor)


def _on_wrapping(wrapper: nn.Module, name: str, _: nn.Module | None) -> None:
    """peft puts each adapted layer in a wrapper, two of whose methods write to that layer's weights."""
    for method in ("merge", "olora_init"):
        if name == "base_layer" and hasattr(type(wrapper), method):
            vars(wrapper)[method] = functools.partial(_call_on_copies, wrapper, method)


def _call_on_copies(wrapper: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    for name, tensor in wrapper.base_layer.named_parameters():
        if shard := _shard_of(tensor):
            _make_private(tensor, f"an adapted layer's {name}", may_move=not shard.on_host_tier)
    return getattr(type(wrapper), method)(wrapper, *args, **kwargs)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if tensor.requires_grad and (shard := _shard_of(tensor)):
                _make_private(tensor, "a trained weight", may_move=tensor.is_cpu and not shard.on_host_tier)


def _make_private(tensor: torch.Tensor, name: str, may_move: bool) -> None:
    if not may_move or hasattr(tensor, "to_local"):
        raise SettingsError(
            f"{name} is shared with other engines, and so is frozen; attach with mode='copy', "
            "or give the keeper --writable for it"
        )
    tensor.data = tensor.detach().clone()


def _attach_again(folder: Path, sent: bytes) -> tuple[torch.Tensor, ...]:
    key = pb.ShardKey.FromString(sent)
    cache = weightcache.attach(folder, component=key.component, rank=key.rank)
    if cache.manifest.key != key:
        raise CacheMissError("the weights that were sent have been replaced since; attach in this process")
    return cache.segments


def _reduce(tensor: torch.Tensor) -> Any:
    """torch would move the sender's weights to new memory, in place."""
    if not (shard := _shard_of(tensor)):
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
