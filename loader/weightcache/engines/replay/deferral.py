"""Puts off filling a model's parameters until each is needed, so that a load never takes the model's size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from weightcache.engines.replay.tensors import Form, has_data, is_large, is_uniform
from weightcache.errors import CacheMissError
from weightcache.memory import devices
from weightcache.memory.reservations import Reservation

_FILLS = ("aten::copy_", "aten::fill_", "aten::zero_")
_EMPTIES = ("aten::empty", "aten::empty_strided", "aten::empty_like", "aten::new_empty")


class Deferral(TorchDispatchMode):
    """A parameter that waits has addresses and no memory, so a kernel that we do not see faults on it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._memory = devices.find(devices.current_id() if device.type == "cuda" else device.type)
        # For each parameter's storage, the steps that give it memory and values.
        self._waiting: dict[torch.UntypedStorage, list[Callable[[], object]]] = {}
        # What those steps will read. Nearly all of it is a mapping of the checkpoint.
        self._sources: WeakSet[torch.UntypedStorage] = WeakSet()
        self._untouched: WeakSet[torch.UntypedStorage] = WeakSet()
        self._frozen: WeakSet[torch.UntypedStorage] = WeakSet()
        # Of the memory that parameters have been given, which torch does not count.
        self.held_bytes = self.peak_bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled quantizer would run eagerly, and might round otherwise."""
        return True

    def taking_parameters(self) -> RemovableHandle:
        return register_module_parameter_registration_hook(self._take)

    def fill(self, tensors: Iterable[torch.Tensor]) -> None:
        self._fill(_storages([*tensors]))

    def fill_all(self) -> None:
        while self._waiting:  # one by one, as those that the model has dropped then go at once
            self._fill([next(iter(self._waiting))])

    def freeze(self, tensor: torch.Tensor) -> None:
        self._frozen.add(tensor.untyped_storage())

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **(kwargs := kwargs or {}))
        # A view that is made of other operators may be a copy, as with `reshape`.
        if (func.is_view and not func._can_decompose()) or str(kwargs.get("device")) == "meta":
            return call()
        if func._schema.name in _EMPTIES:
            self._untouched.update(_storages(made := call()))
            return made
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False), **kwargs)
        self._untouched.difference_update(used := _storages(given))
        changing = (each.name for each in func._schema.arguments if each.is_write)
        written = _storages([given.get(name) for name in changing])
        if any(each in self._frozen for each in written):
            raise CacheMissError(f"{func} changes a weight after its layer has been processed")
        if any(each in self._sources for each in written):
            self.fill_all()
        if func._schema.name in _FILLS and self._can_wait(args[0], _storages(args[1:])):
            self._sources.update(_storages(args[1:]))
            # Either may be given other memory before the call is made.
            kept = [each.detach() if has_data(each) else each for each in args]
            self._waiting[args[0].untyped_storage()].append(partial(func, *kept, **kwargs))
            return args[0]
        self._fill(used)
        return call()

    def _can_wait(self, target: torch.Tensor, sources: list[torch.UntypedStorage]) -> bool:
        is_on_host = all(each.device.type == "cpu" and each not in self._waiting for each in sources)
        return is_on_host and has_data(target) and target.untyped_storage() in self._waiting

    def _fill(self, storages: list[torch.UntypedStorage]) -> None:
        for storage in storages:
            for step in self._waiting.pop(storage, ()):
                step()

    def _take(self, module: object, name: str, parameter: torch.Tensor) -> None:
        is_whole = has_data(parameter) and parameter.nbytes == parameter.untyped_storage().nbytes()
        if not (is_whole and parameter.device == self._device and is_large(parameter)):
            return
        is_unwritten = (storage := parameter.untyped_storage()) in self._untouched
        if storage in self._waiting or not (is_unwritten or is_uniform(parameter)):
            return
        reservation = Reservation(self._memory, size := parameter.nbytes)

        def back() -> None:
            if not has_room(self._device, self.held_bytes + size):
                raise CacheMissError("it needs more GPU memory at once than it may take")
            reservation.fill()
            self.held_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)

        def free() -> None:
            reservation.release()
            self.held_bytes -= size

        hollow = Form.of(parameter).over(self._memory.wrap(reservation.bytes.data_ptr(), size, free))
        steps: list[Callable[[], object]] = [back]
        if not is_unwritten:
            steps.append(partial(hollow.copy_, parameter.detach()[(0,) * parameter.dim()].clone()))
        parameter.data, self._waiting[hollow.untyped_storage()] = hollow, steps
        reservation.release()


def has_room(device: torch.device, size: int) -> bool:
    """Under torch's cap, which is all that keeps a borrower out of its lender's memory."""
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    cap = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.mem_get_info(device)[1]
    return torch.cuda.memory_reserved(device) + size <= cap


def _storages(values: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tree_leaves(values) if has_data(each)]
