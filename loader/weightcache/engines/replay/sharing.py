"""A real load that keeps no tensor which the cache holds already, as another release's record is of no use.

Each layer is filled, processed and compared in turn. Only equal bytes are shared, so nothing needs a proof.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from weightcache.engines.replay.deferral import Deferral
from weightcache.engines.replay.steps import Load, Module
from weightcache.engines.replay.tensors import Form, are_equal, bytes_of, has_data, is_large, is_uniform

_SAMPLE_BYTES = 32
_ALIGNMENT = 64  # kernels are chosen by it


class Shared(NamedTuple):
    model: Module
    # The most that the load took for a while, beyond what torch counts.
    passing_bytes: int


def load_sharing(load: Load, cached: Iterable[torch.Tensor]) -> Shared:
    twins = defaultdict(list)
    for each in filter(has_data, cached):
        twins[_sample(each)].append(bytes_of(each))
    deferral, building = Deferral(load.device), ExitStack()

    def tensors_of(module: Module) -> list[torch.Tensor]:
        found = (each.value for each in load.conventions.graph(module).slots(with_hidden=False).values())
        own = [each for each in found if has_data(each) and each.device == load.device and is_large(each)]
        # A view keeps the tensor that it was made from, and so that one's memory.
        return [*own, *(each._base for each in own if each._base is not None)]

    def share(tensors: Iterable[torch.Tensor]) -> None:
        for own in tensors:
            deferral.fill([own])
            others = (each for each in twins[_sample(own)] if each.data_ptr() != own.data_ptr())
            alike = (each for each in others if are_equal(each, bytes_of(own)))
            # A tensor of one value may be working memory.
            if (twin := next(alike, None)) is not None and not is_uniform(own):
                deferral.freeze(own)  # any other view of it would part from this one
                own.data = Form.of(own).over(twin)
                deferral.freeze(own)

    def on_built(model: Module, read: Callable[[], None], _: object) -> None:
        building.close()
        read()

    @contextmanager
    def processing(layer: Module) -> Iterator[None]:
        deferral.fill(layer.parameters())
        yield
        share(tensors_of(layer))

    with deferral, building:
        building.enter_context(deferral.taking_parameters())
        model = load.run(on_built, processing)
        share(tensors_of(model))
        deferral.fill_all()
    return Shared(model, deferral.peak_bytes - deferral.held_bytes)


def _sample(tensor: torch.Tensor) -> tuple[object, ...]:
    memory = bytes_of(tensor)
    return len(memory), memory.data_ptr() % _ALIGNMENT, *memory[len(memory) // 2 :][:_SAMPLE_BYTES].tolist()
