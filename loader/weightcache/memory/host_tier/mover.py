"""Keeps on the device the groups that a call is using, and the one that it should need next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightcache.memory.host_tier.copies import Copy, GpuCopy
from weightcache.memory.host_tier.groups import Group
from weightcache.memory.host_tier.shard import HostShard


class Mover:
    """For one model. Between calls it holds nothing on the device."""

    def __init__(self, shard: HostShard, outside: Group, successors: Mapping[Group, Group]) -> None:
        self.shard = shard
        self._outside = outside
        # A first guess, which calls correct: a model need not run its layers in the order of their lists.
        self._successors = dict(successors)
        self._side = torch.cuda.Stream(shard.runs_on) if shard.runs_on.type == "cuda" else None
        self._lock = threading.RLock()  # threads share the modules, and so the tensors in them
        self._present: set[Group] = set()
        self._coming: dict[Group, Copy] = {}
        self._previous = outside

    def run(self, group: Group, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock:
            if group in self._present:
                return call(*args, **kwargs)
            if self._outside in self._present:
                return self._visit(group, call, args, kwargs)
            args, kwargs = _on_device((args, kwargs), self.shard.runs_on)
            try:
                return self._visit(self._outside, self.run, (group, call, args, kwargs), {})
            finally:
                self._previous = self._outside
                self._drop_guess()

    def _visit(self, group: Group, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            self._present.add(group)
            if group.size:
                with torch.inference_mode(False):  # they are ordinary tensors, as resident ones are
                    self._bring(group)
            return call(*args, **kwargs)
        finally:
            group.swap_out()
            self._present.discard(group)

    def _bring(self, group: Group) -> None:
        if group not in self._coming:
            self._drop_guess()
            self._start(group)
        group.swap_in(self._coming.pop(group).claim())
        if group is not self._outside:
            self._successors[self._previous] = group
            self._previous = group
        if following := self._successors.get(group):
            self._start(following)

    def _start(self, group: Group) -> None:
        if self._side is None:
            self._coming[group] = Copy(group.pieces, group.size, self.shard.runs_on)
        else:
            self._coming[group] = GpuCopy(group.pieces, group.size, self._side)
        self.shard.count(group.size)

    def _drop_guess(self) -> None:
        while self._coming:
            self._coming.popitem()[1].claim()


def _on_device(value: Any, device: torch.device) -> Any:
    """Scalars stay, as torch takes them from the host. So does a container with nothing to move."""
    if isinstance(value, torch.Tensor):
        return value.to(device) if value.is_cpu and value.dim() else value
    if type(value) not in (dict, list, tuple):
        return value
    given = list(value.values() if isinstance(value, dict) else value)
    moved = [_on_device(each, device) for each in given]
    if all(new is old for new, old in zip(moved, given, strict=True)):
        return value
    return dict(zip(value, moved, strict=True)) if isinstance(value, dict) else type(value)(moved)
