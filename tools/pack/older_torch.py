"""A vLLM plugin that travels in the pack, and gives torch 2.11 what vLLM calls of later releases."""

import importlib
import inspect

import torch
from torch.fx.passes import split_module


def register() -> None:
    if "tuple_return" not in inspect.signature(split_module.split_module).parameters:
        split_module.split_module = importlib.import_module("newer_split_module").split_module
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: torch._C._host_emptyCache())
    vars(torch).setdefault("_foreach_clone", lambda tensors: [each.clone() for each in tensors])
