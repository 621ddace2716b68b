"""Divides a module's shared tensors into groups that move together, and swaps a group's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from weightcache.memory.host_tier.copies import Piece
from weightcache.memory.host_tier.shard import HostShard
from weightcache.memory.slots import Slot, dtype_name, sharded_like
from weightcache.protocol.manifest import ALIGNMENT, span_bytes


@dataclass(frozen=True)
class _Place:
    # Weak, as the module refers to its groups: a dropped model must free its memory at once.
    module: weakref.ref[nn.Module]
    attribute: str
    host: torch.Tensor
    # Setting a parameter's `data` keeps the object, and changes this.
    address: int
    offset: int

    def holder(self) -> dict[str, Any]:
        module = self.module()
        holders = () if module is None else (module._parameters, module._buffers, vars(module))
        return next((each for each in holders if self.attribute in each), {})


class Group:
    """One layer, or all that is outside the layers. A tensor keeps its address modulo ALIGNMENT."""

    def __init__(self, slots: Iterable[Slot], shard: HostShard) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._places: list[_Place] = []
        self._swapped: list[tuple[_Place, torch.Tensor]] = []
        found = [(at, slot) for slot in slots if (at := shard.locate(slot.tensor))]
        last, first, end, base = -1, 0, 0, 0
        for (segment, offset), slot in sorted(found, key=lambda each: each[0]):
            host, start = slot.tensor, offset - offset % ALIGNMENT
            if segment == last and start <= end:  # neighbours go in one copy
                self.pieces.pop()
            else:
                last, first, end, base = segment, start, start, self.size
            end = max(end, offset + span_bytes(dtype_name(host.dtype), host.shape, host.stride()))
            end += -end % ALIGNMENT
            self.pieces.append((base, shard.segments[segment][first:end]))
            self.size = base + end - first
            self._places.append(
                _Place(weakref.ref(slot.module), slot.attribute, host, host.data_ptr(), base + offset - first)
            )

    def swap_in(self, block: torch.Tensor) -> None:
        """A tensor that the engine has put in the place of a cached one is left there."""
        made: dict[int, torch.Tensor] = {}
        for place in self._places:
            holder, host = place.holder(), place.host
            if holder.get(place.attribute) is not host or host.data_ptr() != place.address:
                continue
            if id(host) not in made:
                view = block.view(host.dtype).as_strided(
                    host.shape, host.stride(), place.offset // host.itemsize
                )
                view = sharded_like(host, view)
                made[id(host)] = nn.Parameter(view, False) if isinstance(host, nn.Parameter) else view
            self._swapped.append((place, made[id(host)]))
            holder[place.attribute] = made[id(host)]

    def swap_out(self) -> None:
        for place, moved in self._swapped:
            if (holder := place.holder()).get(place.attribute) is moved:
                holder[place.attribute] = place.host
        self._swapped.clear()


def layer_lists(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of two or more modules that can be called."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
    if is_list and all(type(each).forward is not nn.Module.forward for each in children):
        yield children
    else:
        for child in children:
            yield from layer_lists(child)


def owners(root: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, nn.Module]:
    """Each module's layer. It is `root` for one that is outside the layers, or that several of them use."""
    found: dict[nn.Module, nn.Module] = {}
    is_layer, waiting = set(layers), [(root, root)]
    while waiting:
        module, owner = waiting.pop()
        owner = module if owner is root and module in is_layer else owner
        found[module] = owner if found.get(module, owner) is owner else root
        waiting += [(child, owner) for child in module.children()]
    return found
