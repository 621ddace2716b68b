"""A model's state as text, which one process can compare with another's, and put back."""

from __future__ import annotations

import ast
import base64
import json
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from weightcache.engines.replay import graph as graphs
from weightcache.engines.replay.graph import Graph, Reference
from weightcache.engines.replay.tensors import (
    Form,
    bytes_of,
    chunks,
    has_data,
    is_large,
    is_tensor,
    is_uniform,
)
from weightcache.memory import digests

LITERAL, PARAMETER, TENSOR, MODULE, OBJECT, CODE, ABSENT = (
    "literal",
    "parameter",
    "tensor",
    "module",
    "object",
    "code",
    "absent",
)
_DIGEST = "#"  # no base64 starts so


class Value(NamedTuple):
    kind: str
    # Python source, a tensor's form, a module's path, or a class's name.
    text: str = ""
    # A tensor's bytes, one element if all are alike, a digest, or an object's data. Empty where none counts.
    content: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.text[:120]} {self.content[:24]}".strip()


State = dict[str, Value]
GONE = Value(ABSENT)
# Makes the large tensors that `restore` needs.
Allocate = Callable[[Form], torch.Tensor]


def snapshot(graph: Graph, unread: Collection[str] = (), digested: Collection[str] | None = None) -> State:
    """Reads no large parameter, and no tensor in `unread`. Of other large ones, only the `digested`."""
    modules = {id(module): path for path, module in graph.root.named_modules()}
    state = {}
    for path, (_, _, value) in graph.slots().items():
        state[path] = outline_of(value)
        if isinstance(value, torch.nn.Module) and modules.get(id(value), path) != path:
            state[path] = Value(MODULE, modules[id(value)])
        elif has_data(value) and path not in unread:
            state[path] = state[path]._replace(content=_content(value, digested is None or path in digested))
        elif state[path].kind == OBJECT:
            state[path] = state[path]._replace(content=_data_of(value))
    return state


def outline_of(value: Any) -> Value:
    if (source := graphs.literal(value)) is not None:
        return Value(LITERAL, source)
    if is_tensor(value):
        return Value(
            PARAMETER if isinstance(value, torch.nn.Parameter) else TENSOR, json.dumps(Form.of(value))
        )
    if isinstance(value, FunctionType | MethodType):
        return Value(CODE, getattr(value, "__qualname__", ""))
    if isinstance(value, Enum | torch.dtype | torch.Size):
        return Value(OBJECT, str(value))
    return Value(OBJECT, (value if isinstance(value, type) else type(value)).__qualname__)


def changes(before: State, after: State) -> State:
    paths = [*after, *(path for path in before if path not in after)]
    return {path: after.get(path, GONE) for path in paths if before.get(path) != after.get(path)}


def restore(graph: Graph, values: Mapping[str, Value], allocate: Allocate, device: torch.device) -> None:
    """Passes over what it cannot make, such as an object. The proof shows whether that mattered."""
    slots = graph.slots() if values else {}
    for path, value in values.items():
        if not (slot := slot_at(graph, slots, path)):
            continue
        try:
            if value.kind == LITERAL:
                graphs.put(slot.holder, slot.key, ast.literal_eval(value.text))
            elif value.kind == MODULE:
                graphs.put(slot.holder, slot.key, graph.root.get_submodule(value.text))
            elif value.kind in (PARAMETER, TENSOR):
                _restore_tensor(slot, value, allocate, device)
            elif value.kind == ABSENT and path in slots and values.get(path.rpartition(".")[0]) is None:
                graphs.remove(slot.holder, slot.key)
        except (AttributeError, LookupError, TypeError, ValueError):
            continue


def slot_at(graph: Graph, slots: Mapping[str, Reference], path: str) -> Reference | None:
    """An empty one, if only its holder exists."""
    if path in slots:
        return slots[path]
    parent, _, name = path.rpartition(".")
    holder = slots[parent].value if parent in slots else None if parent else graph.root
    return None if holder is None else Reference(holder, name.replace("/", "."), None)


def put_tensor(slot: Reference, tensor: torch.Tensor, is_parameter: bool) -> None:
    if is_parameter:
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    if is_tensor(slot.value):
        vars(tensor).update(vars(slot.value))
    graphs.put(slot.holder, slot.key, tensor)


def _content(tensor: torch.Tensor, may_digest: bool) -> str:
    if is_large(tensor) and isinstance(tensor, torch.nn.Parameter):
        return ""
    if is_uniform(tensor):
        return base64.b64encode(bytes_of(tensor)[: tensor.element_size()].cpu().numpy().data).decode()
    if not is_large(tensor):
        return base64.b64encode(bytes_of(tensor).cpu().numpy().data).decode()
    return (
        _DIGEST + digests.combine(each.cpu().numpy().data for each in chunks(tensor)).hex()
        if may_digest
        else ""
    )


def _data_of(value: Any) -> str:
    """Of an object that has no attributes to show it, such as numpy's numbers and arrays."""
    if isinstance(value, Number | str | range | slice | PurePath):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(str(outline_of(each)) + _data_of(each) for each in value))
    try:
        with memoryview(value) as view:
            return f"{_DIGEST}{digests.combine([view.tobytes()]).hex()} {view.format} {view.shape}"
    except (TypeError, ValueError):  # it has no bytes
        return ""


def _restore_tensor(slot: Reference, value: Value, allocate: Allocate, device: torch.device) -> None:
    dtype, shape, strides, kind = json.loads(value.text)
    form, tensor = Form(dtype, tuple(shape), tuple(strides), kind), slot.value
    has_bytes = value.content and not value.content.startswith(_DIGEST)
    if outline_of(tensor) != value._replace(content=""):
        if has_bytes or not form.nbytes or kind != device.type:
            place = device if kind == device.type else torch.device(kind)
            tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=place)
        else:
            tensor = allocate(form)
        if is_tensor(slot.value) and outline_of(slot.value).kind == value.kind and not slot.value.is_meta:
            slot.value.data = tensor  # in place, as other objects may refer to it
        else:
            put_tensor(slot, tensor, value.kind == PARAMETER)
    if has_bytes:
        content = torch.frombuffer(bytearray(base64.b64decode(value.content)), dtype=torch.uint8)
        bytes_of(tensor).view(-1, len(content)).copy_(content)
