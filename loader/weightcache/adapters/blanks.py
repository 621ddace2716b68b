"""Fills a model that was made on the meta device, and proves that no tensor of it is left without values.

An engine's modules also keep tensors in lists and in helper objects, where `slots` does not look.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightcache.adapters.slots import dtype_name, slots
from weightcache.errors import CacheMissError

Tensors = Mapping[str, torch.Tensor]
# Whether an object that a module refers to is a part of the model.
IsPart = Callable[[object], bool]
_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Nook:
    """A place for a tensor that is no attribute of a module."""

    name: str
    holder: Any
    key: Any

    @property
    def content(self) -> Any:
        try:
            return self.holder[self.key]
        except LookupError:
            return None


def nooks(model: torch.nn.Module, is_part: IsPart) -> Iterator[Nook]:
    modules = dict(model.named_modules())
    seen = set(map(id, modules.values()))

    def within(name: str, value: object) -> Iterator[Nook]:
        is_container = isinstance(value, dict | list | tuple)
        if id(value) in seen or not (is_container or is_part(value)):
            return
        seen.add(id(value))
        holder: Any = value if is_container else getattr(value, "__dict__", ())
        for key, each in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if isinstance(each, torch.Tensor):
                yield Nook(f"{name}/{key}", holder, key)
            else:
                yield from within(f"{name}/{key}", each)

    for prefix, module in modules.items():
        for attribute, value in list(vars(module).items()):
            if attribute not in _REGISTRIES and not isinstance(value, torch.Tensor):
                yield from within(f"{prefix}.{attribute}".lstrip("."), value)


def outline(model: torch.nn.Module) -> dict[str, str]:
    """Of a model before its load. Settings that change a tensor's form show here, whatever their names."""
    return {slot.name: _form(slot.tensor) for slot in slots(model)}


def fill(model: torch.nn.Module, tensors: Tensors, is_part: IsPart) -> None:
    """Unlike `slots.assign`, lets post-processing have changed a weight's shape."""
    parameters: dict[tuple[Any, ...], torch.Tensor] = {}
    for nook in list(nooks(model, is_part)):
        tensor = tensors.get(nook.name)
        if tensor is not None and _form(tensor) == _form(nook.content) and not isinstance(nook.holder, tuple):
            nook.holder[nook.key] = tensor
    for slot in list(slots(model)):
        tensor = tensors.get(slot.name)
        if tensor is None:
            if slot.is_weight:  # on a real device too, where it would hold whatever the memory did
                raise _unfilled(model, [slot.name])
            continue
        if isinstance(slot.tensor, torch.nn.Parameter):
            tensor = parameters.setdefault(_place(tensor), torch.nn.Parameter(tensor, requires_grad=False))
        setattr(slot.module, slot.attribute, tensor)


def check_filled(model: torch.nn.Module, tensors: Tensors, is_part: IsPart) -> None:
    """Call last. Also catches a step that has transformed a cached parameter a second time."""
    found = {slot.name: slot.tensor for slot in slots(model)}
    found |= {nook.name: nook.content for nook in nooks(model, is_part)}
    if blank := [name for name, tensor in found.items() if tensor.is_meta and tensor.numel()]:
        raise _unfilled(model, blank)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in tensors and parameter.numel() and _place(parameter) != _place(tensors[name]):
            raise CacheMissError(
                f"{type(model).__name__} has replaced the cached {name} in its set-up; load it from disk"
            )


def unloaded(model: torch.nn.Module) -> list[str]:
    """The weights that hold a NaN. In a model made under `marking`, so does each that a load has missed."""
    weights = {slot.name: slot.tensor for slot in slots(model) if slot.is_weight}
    return [
        name
        for name, each in weights.items()
        if each.is_floating_point() and each.numel() and each.max().isnan()
    ]


def marking(is_on: bool) -> None:
    """While it is on, torch fills with NaN the memory that it would leave uninitialised."""
    torch.use_deterministic_algorithms(is_on, warn_only=True)


def _unfilled(model: torch.nn.Module, names: Iterable[str]) -> CacheMissError:
    first, *others = names
    return CacheMissError(
        f"the cache has no values for {first} of {type(model).__name__} ({1 + len(others)} in all); "
        "load it from disk"
    )


def _form(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
