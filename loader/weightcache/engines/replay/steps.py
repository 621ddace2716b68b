"""How an engine's load is shown to a recorder or a replayer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from weightcache.engines.replay.graph import Graph
from weightcache.engines.replay.state import LITERAL, OBJECT, outline_of
from weightcache.engines.replay.tensors import Form, is_tensor

Module = torch.nn.Module
# Is given the new model and two functions, of which it calls one. The first reads the checkpoint into the
# model. The second does what the engine would do meanwhile, such as quantizing, and reads nothing.
OnBuilt = Callable[[Module, Callable[[], None], Callable[[], None]], None]
# Is entered around the post-processing of each layer.
Processing = Callable[[Module], AbstractContextManager[object]]


class Load(Protocol):
    """One rank's load of one model."""

    @property
    def device(self) -> torch.device: ...

    @property
    def conventions(self) -> "Conventions": ...

    def request(self) -> dict[str, Any]:
        """All in the engine's resolved settings that bears on the weights, as JSON values."""

    def run(self, on_built: OnBuilt, processing: Processing) -> Module:
        """Build the model, let `on_built` fill it, and post-process it."""


@dataclass(frozen=True)
class Conventions:
    # Packages whose objects belong to the process and not to the model.
    foreign: tuple[str, ...]
    # Attributes that no forward pass reads.
    ignored: frozenset[str]
    # The attributes in which a layer keeps its kernels.
    kernel_attributes: frozenset[str]

    def graph(self, model: Module) -> Graph:
        return Graph(model, self.foreign, self.ignored)

    def kernels(self, model: Module) -> dict[str, str]:
        """Without numbers, which follow the batch's size, or callables, which follow the compiler's use."""
        slots = self.graph(model).slots(with_hidden=False)
        inside = {path: at.value for path, at in slots.items() if self.kernel_attributes & {*path.split(".")}}
        found = {path: outline_of(value) for path, value in inside.items() if not callable(value)}
        return {
            path: text
            for path, (kind, text, _) in found.items()
            if (kind == OBJECT and not isinstance(inside[path], dict | list | tuple))
            or (kind == LITERAL and isinstance(inside[path], bool))
        }


def layers_of(model: Module) -> dict[str, str]:
    classes = {name or "model class": type(each).__name__ for name, each in model.named_modules()}
    forms = {name: Form.of(each) for name, each in model.named_parameters() if is_tensor(each)}
    return classes | {name: f"{form.dtype} {list(form.shape)}" for name, form in forms.items()}
