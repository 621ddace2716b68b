"""Everything that a model refers to, by path: its modules, their helpers, containers and closures."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from weightcache.engines.replay.tensors import is_tensor

_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy"}
_SCALARS = (type(None), bool, int, float, str, bytes)


class Reference(NamedTuple):
    holder: Any
    key: Any
    value: Any


@dataclass(frozen=True)
class Graph:
    root: torch.nn.Module
    # Packages whose objects belong to the process and not to the model, such as an engine's settings.
    foreign: tuple[str, ...]
    # Attributes that no forward pass reads.
    ignored: frozenset[str]

    def slots(self, with_hidden: bool = True) -> dict[str, Reference]:
        """An object that is met twice is entered once, by its shortest path.

        A hidden module is one that is not registered, such as one in a plain dict.
        """
        queue: deque[tuple[str, Any]] = deque(self.root.named_modules())
        seen, found = {id(module) for _, module in queue}, {}
        while queue:
            prefix, holder = queue.popleft()
            for position, (key, value) in enumerate(self._parts(holder).items()):
                if isinstance(key, str) and key in self.ignored:
                    continue
                name = str(key).replace(".", "/") if isinstance(key, str | int) else position
                found[path := f"{prefix}.{name}".lstrip(".")] = Reference(holder, key, value)
                may_enter = with_hidden or not isinstance(value, torch.nn.Module)
                if id(value) not in seen and may_enter and literal(value) is None:
                    seen.add(id(value))
                    queue.append((path, value))
        return found

    def _parts(self, holder: Any) -> Mapping[Any, Any]:
        if isinstance(holder, torch.nn.Module):
            own = {name: value for name, value in vars(holder).items() if name not in _MODULES_OWN}
            hooks = {"_hooks": (*holder._forward_pre_hooks.values(), *holder._forward_hooks.values())}
            return {**holder._parameters, **holder._buffers, **holder._modules, **own, **hooks}
        if isinstance(holder, dict):
            return dict(holder)
        if isinstance(holder, list | tuple | deque):
            return dict(enumerate(holder))
        if isinstance(holder, partial):
            return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
        if isinstance(holder, MethodType):
            return {"__self__": holder.__self__}
        if isinstance(holder, CellType):
            with suppress(ValueError):  # it is empty
                return {"cell_contents": holder.cell_contents}
        if is_tensor(holder) or isinstance(holder, SimpleNamespace):
            return vars(holder)
        if isinstance(holder, type | Enum) or self._is_foreign(holder):
            return {}
        if isinstance(holder, FunctionType):
            return dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        names = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
        slots = {name: getattr(holder, name, None) for name in names if not name.startswith("__")}
        return {**getattr(holder, "__dict__", {}), **slots}

    def _is_foreign(self, value: object) -> bool:
        home = str(value.__module__ if isinstance(value, FunctionType) else type(value).__module__)
        return home.partition(".")[0] in _LIBRARIES or home.startswith(self.foreign)


def put(holder: Any, key: Any, value: object) -> None:
    """Raises TypeError or AttributeError where the holder cannot change."""
    if isinstance(holder, dict | list | tuple | deque):
        holder[key] = value  # type: ignore[index]
    elif isinstance(holder, torch.nn.Module):
        if key in holder._parameters and not isinstance(value, torch.nn.Parameter | None):
            delattr(holder, key)
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)  # a frozen dataclass too


def remove(holder: Any, key: Any) -> None:
    if isinstance(holder, dict | list | tuple | deque):
        del holder[key]  # type: ignore[union-attr]
    else:
        delattr(holder, key)


def literal(value: Any) -> str | None:
    """Python source for a plain value, the same in every process. None for any other value."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if kind not in (list, tuple, set, dict):
        return None
    entries: Iterable[Sequence[Any]] = value.items() if kind is dict else zip(value)
    parts = []
    for entry in entries:
        if None in (texts := [*map(literal, entry)]):
            return None
        parts.append(": ".join(map(str, texts)) + ",")
    if kind is set:
        return f"{{{' '.join(sorted(parts))}}}" if parts else "set()"
    brackets = repr(kind())
    return f"{brackets[0]}{' '.join(parts)}{brackets[1]}"
