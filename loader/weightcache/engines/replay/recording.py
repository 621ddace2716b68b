"""Watches a real load, to learn which tensors are its weights and what else it changed."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from weightcache.engines.replay import blanks
from weightcache.engines.replay.graph import Reference
from weightcache.engines.replay.record import LoadRecord
from weightcache.engines.replay.state import State, changes, snapshot
from weightcache.engines.replay.steps import Load, Module, layers_of
from weightcache.engines.replay.tensors import bytes_of, has_data, is_large, is_uniform
from weightcache.errors import InvalidModelError, SettingsError

_OWN = "weightcache_own"


def keep_own(module: Module) -> None:
    """Keeps out of the cache a module that a model's constructor is about to fill from other files."""
    for parameter in module.parameters():
        parameter.data = torch.empty_like(parameter)  # in place of any scratch memory
        vars(parameter)[_OWN] = True


@dataclass(frozen=True)
class Recording:
    model: Module
    record: LoadRecord
    # By path. Many paths can lead to one tensor.
    weights: dict[str, torch.Tensor]
    # Those that kernels may use as working memory.
    private: frozenset[str]


def record(load: Load, may_lack_weights: bool = False) -> Recording:
    """`may_lack_weights` is for a draft, which takes whole layers from its target afterwards."""
    request = load.request()
    forms: dict[str, str] = {}
    blank: dict[str, torch.dtype] = {}
    unloaded: list[str] = []
    built: State = {}
    loaded: State = {}

    def on_built(model: Module, read: Callable[[], None], _: object) -> None:
        forms.update(layers_of(model))
        for parameter in filter(has_data, model.parameters()):
            blanks.mark_integers(parameter)
        built.update(snapshot(graph := load.conventions.graph(model)))
        read()
        loaded.update(changes(built, snapshot(graph, digested=built)))
        parameters = ((name, each) for name, each in model.named_parameters() if has_data(each))
        for name, parameter in parameters:
            if blanks.has_blanks(parameter):
                blank[name] = parameter.dtype
                if may_lack_weights and blanks.is_blank(parameter):
                    unloaded.append(name)

    with blanks.marking():
        model = load.run(on_built, nullcontext)
        slots = (graph := load.conventions.graph(model)).slots()
        unwritten = _clear_unwritten(slots)
    if missing := [
        name for name in blank if name not in unloaded and _matters(name, blank[name], slots, built)
    ]:
        raise InvalidModelError(
            f"the checkpoint has no values, or NaN, for all or part of {missing[0]} ({len(missing)} in all); "
            "check that its config belongs to these weights"
        )
    final = changes(built, snapshot(graph, unread=unwritten, digested=built))
    weights = _weights(
        slots, {*final} - unwritten, {id(slots[name].value) for name in unloaded if name in slots}
    )
    if away := next((path for path, each in weights.items() if each.device != load.device), None):
        raise SettingsError(
            f"the engine keeps {away} on {weights[away].device}, and the cache is on {load.device}; "
            "turn offloading off",
            reason="Unsupported",
        )
    final = {path: value._replace(content="") if path in weights else value for path, value in final.items()}
    declared = {_storage(each) for path, each in weights.items() if path in forms}
    private = [
        path for path, each in weights.items() if _storage(each) not in declared and not is_large(each)
    ]
    made = LoadRecord(request, forms, load.conventions.kernels(model), loaded, final, unloaded)
    return Recording(model, made, weights, frozenset(private))


def _clear_unwritten(slots: Mapping[str, Reference]) -> set[str]:
    """Working memory. A NaN left there could reach an answer through a batch's padding."""
    tensors = {path: at.value for path, at in slots.items() if has_data(at.value)}
    working = {path: each for path, each in tensors.items() if not isinstance(each, torch.nn.Parameter)}
    unwritten = {path for path, each in working.items() if blanks.is_unwritten(each)}
    for path in unwritten:
        bytes_of(working[path]).zero_()
    return unwritten


def _matters(name: str, dtype: torch.dtype, slots: Mapping[str, Reference], built: State) -> bool:
    """Post-processing drops parameters that a format does not use, and clears padding."""
    if name not in slots:  # unless it has only been renamed
        layer = name.rpartition(".")[0]
        added = (at.value for path, at in slots.items() if path.startswith(f"{layer}.") and path not in built)
        return any(has_data(each) and is_large(each) for each in added)
    if not has_data(tensor := slots[name].value) or getattr(tensor, "retired", False):
        return False
    # A repacking hides an integer's mark, and a cast to 8 bits may clamp a NaN.
    keeps_nan = tensor.dtype == dtype and dtype.is_floating_point and dtype.itemsize > 1
    return not keeps_nan or blanks.has_blanks(tensor)


def _weights(
    slots: Mapping[str, Reference], changed: set[str], unloaded: set[int]
) -> dict[str, torch.Tensor]:
    """Parameters, large tensors that the load has made or changed, and all views of either."""
    tensors = {
        path: at.value for path, at in slots.items() if has_data(at.value) and id(at.value) not in unloaded
    }

    def is_weight(path: str, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter):
            return _OWN not in vars(tensor)
        return path in changed and is_large(tensor) and not is_uniform(tensor)

    storages = {_storage(each) for path, each in tensors.items() if is_weight(path, each)}
    return {path: each for path, each in tensors.items() if _storage(each) in storages}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
