"""What a component will take once it is loaded, judged from its checkpoint's headers. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightcache.engines import registry
from weightcache.protocol.manifest import ALIGNMENT, ITEM_BYTES
from weightcache_daemon.settings import AUTO, CAST_DTYPES, Settings, check_as_stored

# Some models shard these. Counting them whole errs on the safe side.
_EMBEDDING = re.compile(r"embed|\b(wte|wpe|shared)\b")


@dataclass(frozen=True)
class Tensor:
    name: str
    # torch's name, where it is a type that an engine casts.
    dtype: str
    axes: int
    size: int


@dataclass(frozen=True)
class Headers:
    tensors: tuple[Tensor, ...]
    # Empty where the checkpoint has none.
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Size:
    rank_bytes: int
    # Why it is only an estimate. Empty where it is exact.
    doubts: tuple[str, ...] = ()
    quantized: bool = False


def size_of(settings: Settings, headers: Headers) -> Size:
    quantized = bool(headers.config.get("quantization_config"))
    engine = _engine(settings, headers)
    if engine == registry.AS_STORED:
        return Size(_laid_out([tensor.size for tensor in headers.tensors]), quantized=quantized)

    dtype = None if quantized else _dtype(settings, headers)
    sizes = [_shard_bytes(tensor, dtype, settings.ranks) for tensor in headers.tensors]
    doubts = []
    if dtype and any(tensor.dtype in CAST_DTYPES and tensor.dtype != dtype for tensor in headers.tensors):
        doubts.append(f"cast to {dtype}")
    if settings.ranks > 1:
        doubts.append(f"matrices split over {settings.ranks} ranks, with embeddings and vectors whole")
    doubts.append(f"the {engine} engine may tie, drop or add tensors")
    return Size(_laid_out(sizes), tuple(doubts), quantized)


def _engine(settings: Settings, headers: Headers) -> str:
    """Refuses what a keeper would."""
    engine = settings.engine
    if engine == AUTO:
        engine = registry.likely_default_for(headers.config, settings.trust_remote_code)
    if engine == registry.AS_STORED:
        check_as_stored(settings, settings.model)
    registry.check_config(engine, settings.model, headers.config)
    return engine


def _dtype(settings: Settings, headers: Headers) -> str | None:
    """With no --dtype an engine still casts: to the config's type, or else to the first tensor's."""
    stored = (tensor.dtype for tensor in sorted(headers.tensors, key=lambda tensor: tensor.name))
    choices = (settings.dtype, headers.config.get("dtype"), headers.config.get("torch_dtype"), *stored)
    return next((choice for choice in choices if choice in CAST_DTYPES), None)


def _shard_bytes(tensor: Tensor, dtype: str | None, ranks: int) -> int:
    size = tensor.size
    if dtype and tensor.dtype in CAST_DTYPES:
        size = size // ITEM_BYTES[tensor.dtype] * ITEM_BYTES[dtype]
    is_split = tensor.axes > 1 and not _EMBEDDING.search(tensor.name)
    return -(-size // ranks) if is_split else size


def _laid_out(sizes: list[int]) -> int:
    return max(sum(size + -size % ALIGNMENT for size in sizes), ALIGNMENT)
