"""Reads a safetensors header. The safetensors package does not tell where a tensor's bytes are."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightcache.errors import InvalidModelError
from weightcache.protocol.manifest import ITEM_BYTES, problem_with_shape

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_TENSORS = 1_000_000  # in a whole checkpoint
_LENGTH_BYTES = 8
_AGAIN = "download or copy it again"
_POINTERS = {
    b"version ": "Git LFS pointer, not the weights; run `git lfs pull`",
    b"/annex/o": "git-annex pointer, not the weights; run `git annex get`",
    b"# xet ve": "Xet pointer, not the weights; download it with `hf download`",
    b"../../bl": "link that was copied as text, not the weights; copy it again with `cp -L`",
}
DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    # In bytes from the start of the file.
    offset: int
    size: int


def read_header(path: Path, room: int = MAX_TENSORS) -> list[StoredTensor]:
    """The file's tensors, in the order of their bytes. There may be `room` of them."""
    try:
        text = _read_text(path)
        if text.count(b'"data_offsets"') > room:  # far quicker than parsing them
            raise ValueError(f"takes the checkpoint over the limit of {MAX_TENSORS} tensors")
        data_start = _LENGTH_BYTES + len(text)
        tensors = [_parse(name, entry, path, data_start) for name, entry in _entries(text).items()]
        tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
        _check_extents(tensors, data_start, path.stat().st_size)
    except ValueError as error:
        raise InvalidModelError(f"{path} {error}") from None
    return tensors


def _read_text(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
        if start in _POINTERS:
            raise ValueError(f"is a {_POINTERS[start]}")
        length = int.from_bytes(start, "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"is not a safetensors file, or its header is over {MAX_HEADER_BYTES} bytes")
        text = file.read(length)
    if len(start) < _LENGTH_BYTES or len(text) < length:
        raise ValueError(f"is truncated within its header; {_AGAIN}")
    return text


def _entries(text: bytes) -> dict[str, Any]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise ValueError(f"has a header that is not a JSON object; {_AGAIN}")
    entries.pop("__metadata__", None)
    return entries


def _parse(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(stored), "shape": [*shape], "data_offsets": [begin, end]} if (
            all(type(number) is int and number >= 0 for number in (*shape, begin, end))
            and not problem_with_shape(shape)
            and name == name.encode(errors="ignore").decode()  # JSON can hold half a surrogate pair
        ):
            pass
        case _:
            raise ValueError(f"has a malformed header entry for {name!r}; {_AGAIN}")
    if stored not in DTYPES:
        raise ValueError(f"stores {name!r} as {stored}, which torch has no type for; convert it")
    if stored == "F4":  # the header counts values, and torch counts pairs of them
        if not shape or shape[-1] % 2:
            raise ValueError(f"stores {name!r} as F4 with an odd last size, which torch cannot hold")
        shape[-1] //= 2
    size = math.prod(shape) * ITEM_BYTES[DTYPES[stored]]
    if end - begin != size:
        raise ValueError(f"gives {name!r} {end - begin} bytes where its shape needs {size}; {_AGAIN}")
    return StoredTensor(name, DTYPES[stored], tuple(shape), path, data_start + begin, size)


def _check_extents(tensors: list[StoredTensor], data_start: int, file_size: int) -> None:
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "follows a gap"
            raise ValueError(f"is damaged: {tensor.name!r} {fault}; {_AGAIN}")
        end += tensor.size
    if end != file_size:
        fault = "is truncated" if file_size < end else "has bytes after its last tensor"
        raise ValueError(f"{fault}: it has {file_size} bytes and its header describes {end}; {_AGAIN}")
