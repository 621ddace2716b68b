"""All use of FlashInfer, much of which is private. Importing this module does not import FlashInfer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Tensor = torch.Tensor


@dataclass
class Activity:
    """Of the autotuner."""

    hits: int = 0
    misses: int = 0
    profiled: int = 0
    # The last reason why a tactic could not be timed. The autotuner itself carries on in silence.
    error: Exception | None = None


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def environment() -> dict[str, str]:
    from flashinfer.autotuner import _collect_metadata

    return {name: str(value) for name, value in _collect_metadata().items()}


def token_counts(most: int) -> list[int]:
    """FlashInfer's own steps, up to the first that is no less than `most`."""
    from flashinfer.fused_moe.utils import map_to_hybrid_bucket_uncapped as round_up

    counts = [1]
    while counts[-1] < most:
        counts.append(round_up(counts[-1] + 1))
    return counts


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes what `torch.nn.functional.linear` does, with an input of two axes."""
    import flashinfer

    # The one back end that needs no download and no package beyond the CUDA toolkit.
    result: Tensor = flashinfer.mm_bf16(rows, weight.t(), bias=bias, backend="cublaslt")
    return result


def tuning() -> AbstractContextManager[None]:
    from flashinfer.autotuner import autotune

    context: AbstractContextManager[None] = autotune(True)
    return context


def tune_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """For this count of rows alone: release 0.7.2 keys an entry by the exact count as well as by its step."""
    from flashinfer.autotuner import autotune

    # The tuner would make ten copies of the weight, to time one of them behind a flushed L2 cache.
    without_copies = _around("_prepare_input_tensors_with_batches", lambda _, inputs, *__, **___: [inputs])
    with autotune(True, tuning_buckets=(len(rows),)), without_copies:
        linear(rows, weight, bias)


def load_table(path: Path) -> None:
    if not _tuner().load_configs(str(path)):
        raise ValueError(f"{path} is for another GPU or other libraries")


def save_table(path: Path) -> None:
    _tuner().save_configs(str(path))


def forget_tables() -> None:
    _tuner().clear_cache()


@contextmanager
def watching() -> Iterator[Activity]:
    seen = Activity()

    def search(inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        found = inner(*arguments, **options)
        seen.hits += bool(found[0])
        seen.misses += not found[0]
        return found

    def profile(inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        seen.profiled += 1
        try:
            return inner(*arguments, **options)
        except Exception as error:
            seen.error = error.with_traceback(None)  # its frames hold GPU memory
            raise

    with _around("search_cache", search), _around("_profile_single_kernel", profile):
        yield seen


def move_workspace(base: Path) -> None:
    """FlashInfer reads its folder's variable once, on import, and an engine imports before it attaches."""
    paths = sys.modules.get("flashinfer.jit.env")
    old = getattr(paths, "FLASHINFER_BASE_DIR", None)
    for name in ("CACHE", "WORKSPACE", "JIT", "GEN_SRC", "BASE"):
        if old and (path := getattr(paths, f"FLASHINFER_{name}_DIR", None)):
            setattr(paths, f"FLASHINFER_{name}_DIR", base / path.relative_to(old))


def free_buffers() -> None:
    for name in ("_cache_buf", "_cache_buf_retired"):
        getattr(sys.modules.get("flashinfer.utils"), name, []).clear()


def _tuner() -> Any:
    from flashinfer.autotuner import AutoTuner

    return AutoTuner.get()


@contextmanager
def _around(method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    tuner = _tuner()
    inner = getattr(tuner, method)
    setattr(tuner, method, lambda *arguments, **options: wrapper(inner, *arguments, **options))
    try:
        yield
    finally:
        setattr(tuner, method, inner)
