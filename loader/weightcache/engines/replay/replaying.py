"""Runs a recorded load again on scratch weights, and gives the model the cached ones."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from weightcache.engines.replay.graph import Graph, Reference
from weightcache.engines.replay.record import LoadRecord
from weightcache.engines.replay.scratch import Scratch
from weightcache.engines.replay.state import (
    GONE,
    PARAMETER,
    State,
    Value,
    outline_of,
    put_tensor,
    restore,
    slot_at,
    snapshot,
)
from weightcache.engines.replay.steps import Load, Module, layers_of
from weightcache.engines.replay.tensors import Form, bytes_of, has_data, is_tensor
from weightcache.errors import CacheMissError, UnprovenError
from weightcache.protocol.fingerprint import compare

Weights = Mapping[str, torch.Tensor]
_MAX_NAMED = 5


def differences(field: str, wanted: Any, cached: Any) -> list[str]:
    return list(islice(compare(field, wanted, cached), _MAX_NAMED))


def replay(load: Load, record: LoadRecord, weights: Weights) -> Module:
    """For a record that has been proved. Raises CacheMissError if these settings give another model."""
    scratch = Scratch(load.device)
    graph, slots, derived = _set_up(load, record, weights, scratch, lambda graph: None)
    for path, value in record.final.items():
        if is_tensor(own := getattr(slots.get(path), "value", None)) and value.content:
            _require(differences(path, outline_of(own).text, value.text))
    restore(graph, record.final, scratch.allocate, load.device)
    _finish(load, graph, record, weights, scratch)
    if unproven := derived - {*record.derived}:
        raise CacheMissError(f"these arguments make {min(unproven)}, for which the cache has no values")
    return graph.root


def prove(load: Load, record: LoadRecord, weights: Weights) -> tuple[Module, LoadRecord]:
    """Replay a fresh record, with the settings that made it, and show that the model is the loaded one.

    The record that comes back has only what a replay cannot work out from scratch weights.
    """
    scratch = Scratch(load.device)
    built: State = {}
    try:
        graph, _, derived = _set_up(load, record, weights, scratch, lambda at: built.update(snapshot(at)))
        expected = {path: value for path, value in (built | record.final).items() if value != GONE}
        unread = {
            *weights,
            *record.unloaded,
            *(path for path, value in expected.items() if not value.content),
        }

        def missed() -> dict[str, tuple[Value, Value]]:
            found = snapshot(graph, unread, digested=built)
            wanted = {
                path: at._replace(content="") if path in unread else at for path, at in expected.items()
            }
            pairs = {path: (wanted.get(path, GONE), found.get(path, GONE)) for path in wanted | found}
            return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}

        corrections = {path: wanted for path, (wanted, _) in missed().items()}
        restore(graph, corrections, scratch.allocate, load.device)
        _finish(load, graph, record, weights, scratch)
        if left := missed():
            path, (wanted, found) = next(iter(left.items()))
            raise CacheMissError(
                f"{path} is {wanted} when loaded and {found} when attached ({len(left)} in all)"
            )
    except CacheMissError as error:
        raise UnprovenError(f"the model cannot be made again from the cache: {error}") from None
    return graph.root, replace(record, final=corrections, derived=sorted(derived))


def _set_up(
    load: Load, record: LoadRecord, weights: Weights, scratch: Scratch, on_graph: Callable[[Graph], None]
) -> tuple[Graph, dict[str, Reference], set[str]]:
    """Also gives the paths of the tensors that were made from scratch weights, or may have been."""
    forms = {Form.of(each) for each in weights.values()}
    built: dict[str, Reference] = {}
    building = ExitStack()

    def on_built(model: Module, _: object, pass_over: Callable[[], None]) -> None:
        building.close()
        _require(differences("layers", layers_of(model), record.layers))
        scratch.reset()
        on_graph(graph := load.conventions.graph(model))
        built.update(graph.slots())
        pass_over()
        restore(graph, record.loaded, scratch.allocate, load.device)

    @contextmanager
    def processing(layer: Module) -> Iterator[None]:
        yield
        for slot in load.conventions.graph(layer).slots(with_hidden=False).values():
            if has_data(slot.value) and Form.of(slot.value) in forms and not scratch.holds(slot.value):
                scratch.take(slot.value)

    with building:
        building.enter_context(scratch.taking_parameters())
        graph = load.conventions.graph(load.run(on_built, processing))
    slots, before = graph.slots(), {id(each.value) for each in built.values()}
    return (
        graph,
        slots,
        {path for path, at in slots.items() if has_data(at.value) and id(at.value) not in before},
    )


def _finish(load: Load, graph: Graph, record: LoadRecord, weights: Weights, scratch: Scratch) -> None:
    slots = graph.slots()
    _require(differences("kernels", load.conventions.kernels(graph.root), record.kernels))
    bound: dict[int, int] = {}
    for path, cached in weights.items():
        slot, form = slot_at(graph, slots, path), Form.of(cached)
        if not (slot and is_tensor(own := slot.value) and Form.of(own) == form):
            raise CacheMissError(
                f"{path}: wanted {outline_of(slot and slot.value)}, cached {outline_of(cached)}"
            )
        # In place, as kernels may refer to it. Scratch weights that look alike may have been tied, though.
        if bound.setdefault(id(own), cached.data_ptr()) == cached.data_ptr():
            own.data = form.over(bytes_of(cached))
        else:
            put_tensor(slot, form.over(bytes_of(cached)), outline_of(own).kind == PARAMETER)
    unloaded = {id(slots[name].value) for name in record.unloaded if name in slots}
    for path, (_, _, value) in slots.items():
        if has_data(value) and id(value) not in unloaded and scratch.holds(value):
            raise CacheMissError(f"the cache has no values for {path}")


def _require(found: list[str]) -> None:
    if found:
        raise CacheMissError(f"these arguments give the model other layers: {'; '.join(found)}")
