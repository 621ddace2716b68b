"""Makes a module's calls go through a mover.

Each module gets a subclass of its own class, under the same name. torch's forward hooks would miss `generate`
and a KeyboardInterrupt, and could not change what `device` says.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import nn

from weightcache.errors import SettingsError
from weightcache.memory.host_tier import HOOK, Offload
from weightcache.memory.host_tier.groups import Group, layer_lists, owners
from weightcache.memory.host_tier.mover import Mover
from weightcache.memory.host_tier.shard import HostShard
from weightcache.memory.slots import Slot, slots

# Any other method is served by the hooks of the modules that it calls.
_ENTRY_POINTS = ("__call__", "forward", "generate", "encode", "decode")
_Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _Hook:
    mover: Mover
    group: Group
    own_class: type[nn.Module]

    def __reduce__(self) -> NoReturn:
        raise SettingsError(
            f"a {self.own_class.__name__} on the host tier cannot be copied or pickled; "
            "make another and assign the cache to it"
        )


def install(root: nn.Module, shard: HostShard, offload: Offload) -> None:
    """For a module that has the shard's tensors, and no hooks."""
    lists = list(layer_lists(root)) if offload == "layers" else []
    owner_of = owners(root, (layer for each in lists for layer in each))
    owned: dict[nn.Module, list[Slot]] = {owner: [] for owner in owner_of.values()}
    for slot in slots(root):
        owned[owner_of[slot.module]].append(slot)
    groups = {owner: Group(found, shard) for owner, found in owned.items()}
    successors: dict[Group, Group] = {}
    for layers in lists:
        successors.update(pairwise(groups[each] for each in layers if each in groups and groups[each].size))
    mover = Mover(shard, groups[root], successors)
    for module, owner in owner_of.items():
        if module is root or next(slots(module), None):
            vars(module)[HOOK] = _Hook(mover, groups[owner], type(module))
            module.__class__ = _hooked(type(module))  # type: ignore[arg-type]


def remove(root: nn.Module) -> None:
    for module in root.modules():
        if hook := vars(module).pop(HOOK, None):
            module.__class__ = hook.own_class


@functools.cache
def _hooked(own_class: type[nn.Module]) -> type[nn.Module]:
    """An instance with no hook, such as a slice of a Sequential, behaves as one of `own_class`."""
    own_device: Any = inspect.getattr_static(own_class, "device", None)

    def apply(module: nn.Module, convert: _Convert, *args: Any, **kwargs: Any) -> Any:
        if hook := vars(module).get(HOOK):
            convert = functools.partial(_convert_unless_shared, hook, convert)
        return own_class._apply(module, convert, *args, **kwargs)

    def device(module: nn.Module) -> Any:
        hook = vars(module).get(HOOK)
        return hook.mover.shard.runs_on if hook else own_device.__get__(module)

    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["_apply"] = apply  # behind `to` and its kin
    if isinstance(own_device, property):
        members["device"] = property(device, own_device.fset)
    for name in _ENTRY_POINTS:
        method = inspect.getattr_static(own_class, name, None)
        if inspect.isfunction(method) and method is not nn.Module.forward:
            members[name] = _around(method)
    return type(own_class.__name__, (own_class,), members)


def _around(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # transformers reads the signatures
    def hooked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph would keep the addresses of weights that have gone.
        run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
        return run(module, method, args, kwargs)

    return hooked


def _run(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if hook := vars(module).get(HOOK):
        return hook.mover.run(hook.group, method, (module, *args), kwargs)
    return method(module, *args, **kwargs)


def _convert_unless_shared(hook: _Hook, convert: _Convert, tensor: torch.Tensor) -> torch.Tensor:
    """`to("cuda")` changes nothing, as for resident weights."""
    shard = hook.mover.shard
    if not shard.locate(tensor):
        return convert(tensor)
    wanted = convert(torch.empty(0, dtype=tensor.dtype, device=shard.runs_on))
    if (wanted.dtype, wanted.device) != (tensor.dtype, shard.runs_on):
        raise SettingsError(
            f"{hook.own_class.__name__} is on the host tier, as {tensor.dtype} for {shard.runs_on}, and "
            f"cannot become {wanted.dtype} on {wanted.device}; use the keeper's --dtype, or mode='copy'"
        )
    return tensor
