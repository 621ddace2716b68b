"""Runs FlashInfer's autotuner on a shard's own matrices."""

import contextlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from weightcache.client.attachment import Attachment
from weightcache.errors import WeightCacheError, summary
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Tuned, Untuned, tuned, untuned
from weightcache.tuning import flashinfer
from weightcache.tuning.caches import key_of
from weightcache_daemon.builder.warmup.tables import Tables
from weightcache_daemon.settings import WarmUp

_ORIGINS = {
    Tuned.HERE: "tuned here",
    Tuned.CACHED: "from the cache folder",
    Tuned.SEEDED: "from another keeper",
}


class Shape(NamedTuple):
    outputs: int
    inputs: int
    has_bias: bool


Layer = tuple[torch.Tensor, torch.Tensor | None]


def layers_of(tensors: Mapping[str, torch.Tensor]) -> dict[Shape, Layer]:
    """One for each shape. An embedding counts, as it is often the output layer too."""
    layers: dict[Shape, Layer] = {}
    for name, weight in tensors.items():
        if _is_tunable(name, weight):
            bias = tensors.get(name.removesuffix("weight") + "bias")
            if not (bias is not None and bias.shape == weight.shape[:1] and _is_plain(bias)):
                bias = None
            layers.setdefault(Shape(weight.shape[0], weight.shape[1], bias is not None), (weight, bias))
    return dict(sorted(layers.items()))


def _is_tunable(name: str, weight: torch.Tensor) -> bool:
    return name.endswith("weight") and weight.dim() == 2 and _is_plain(weight)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_aligned = tensor.data_ptr() % 256 == 0
    return tensor.dtype == torch.bfloat16 and tensor.numel() > 0 and tensor.is_contiguous() and is_aligned


def tune(cache: Attachment, settings: WarmUp, note: Callable[[str], None]) -> pb.Tuning:
    layers = layers_of(cache.tensors)
    if not layers:
        message = "there is no bfloat16 matrix to tune; try --dtype bfloat16"
        return pb.Tuning(verdict=untuned(Untuned.NOTHING_TO_TUNE, message))
    tables, counts = Tables(settings, note), flashinfer.token_counts(settings.max_tokens)
    name = key_of([list(layers), counts])

    def check(_: Path) -> None:
        """A table that loads need not hit, so this asks as an engine does."""
        with flashinfer.watching() as asked:
            _for_each(layers.values(), counts, flashinfer.linear)
        if asked.hits < (wanted := len(layers) * len(counts)):
            raise WeightCacheError(
                f"the table has an entry for {asked.hits} of {wanted} products{cause_in(seen)}"
            )

    with flashinfer.watching() as seen:
        origin = tables.reuse(name, check)
        if not origin:
            with contextlib.redirect_stderr(io.StringIO()):  # the tuner draws a bar for each product
                _for_each(layers.values(), counts, flashinfer.tune_linear)
            tables.save(name, check)
    tuning = pb.Tuning(token_counts=counts)
    add_table(tuning, cache, tables, name, origin or Tuned.HERE, seen.profiled)
    return tuning


def add_table(
    tuning: pb.Tuning, cache: Attachment, tables: Tables, name: str, origin: str, profiled: int
) -> None:
    """Each table includes those before it."""
    tuning.environment.update(tables.environment)
    tuning.tables.append(name)
    tuning.entries = tables.entries(name)
    tuning.profiled += profiled
    origin = Tuned.HERE if tuning.profiled else origin
    matrices = [_is_tunable(*each) for each in cache.tensors.items() if each[1].dim() >= 2]
    message = (
        f"{tuning.entries} FlashInfer entries, {_ORIGINS[origin]}, "
        f"for {sum(matrices)} of {len(matrices)} weight matrices"
    )
    tuning.verdict.CopyFrom(tuned(origin, message))


def cause_in(seen: flashinfer.Activity) -> str:
    return f" (a tactic failed with {summary(seen.error)})" if seen.error else ""


def _for_each(layers: Iterable[Layer], counts: Sequence[int], run: Callable[..., object]) -> None:
    for weight, bias in layers:
        for count in counts:
            run(torch.randn(count, weight.shape[1], dtype=weight.dtype, device=weight.device), weight, bias)
            if weight.is_cuda:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # blocks of the last count's sizes would pile up
