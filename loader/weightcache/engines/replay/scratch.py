"""Memory for weights whose values do not matter. All those of one size share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from weightcache.engines.replay.tensors import Form, has_data, holds_numbers, is_large


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: dict[tuple[int, str], torch.Tensor] = {}

    def allocate(self, form: Form) -> torch.Tensor:
        if (key := (form.nbytes, form.dtype)) not in self._memory:
            self._memory[key] = torch.empty(form.nbytes, dtype=torch.uint8, device=self._device)
            self._fill(key)
        return form.over(self._memory[key])

    def holds(self, tensor: torch.Tensor) -> bool:
        address = tensor.data_ptr()
        return any(0 <= address - memory.data_ptr() < len(memory) for memory in self._memory.values())

    def take(self, tensor: object) -> None:
        """Free a large tensor's own memory."""
        if has_data(tensor) and tensor.device == self._device and is_large(tensor):
            tensor.data = self.allocate(Form.of(tensor))

    @contextmanager
    def taking_parameters(self) -> Iterator[None]:
        """Each as it is registered, so that a model never takes its own size."""
        with register_module_parameter_registration_hook(lambda _, __, parameter: self.take(parameter)):
            yield

    def reset(self) -> None:
        """Undo whatever a model's constructor has written."""
        for key in self._memory:
            self._fill(key)

    def _fill(self, key: tuple[int, str]) -> None:
        """A scale of 1 and an index of 0 pass any check."""
        memory, dtype = self._memory[key], getattr(torch, key[1])
        if holds_numbers(dtype):
            memory.view(dtype).fill_(1)
        else:
            memory.zero_()


@contextmanager
def large_blocks_kept_whole() -> Iterator[None]:
    """Or a small tensor that stays would be cut from a freed weight's block, and hold all of it."""
    usual = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    try:
        with suppress(ValueError):  # the user has asked for larger segments
            torch._C._accelerator_setAllocatorSettings(f"max_split_size_mb:32,{usual}".rstrip(","))
        yield
    finally:
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings(usual)
