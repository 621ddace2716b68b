"""The rules that a manifest obeys."""

from collections.abc import Sequence

from weightcache.errors import ProtocolError
from weightcache.protocol import messages as pb

MANIFEST_VERSION = 1
DEFAULT_COMPONENT = "model"

# Bytes per element, by torch's name for the type.
ITEM_BYTES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["uint32", "int32", "float32"], 4),
    **dict.fromkeys(["uint64", "int64", "float64", "complex64"], 8),
    "complex128": 16,
}


def span_bytes(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from a tensor's first byte to just past its last."""
    last = 0
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0
        last += (size - 1) * stride
    return (last + 1) * ITEM_BYTES[dtype]


def resident_bytes(manifest: pb.Manifest) -> int:
    return sum(segment.size for segment in manifest.segments)


def check(manifest: pb.Manifest) -> None:
    """Raise unless every tensor lies aligned and whole inside its segment."""
    if manifest.version != MANIFEST_VERSION:
        raise ProtocolError(
            f"the keeper's manifest has version {manifest.version} and this loader reads version "
            f"{MANIFEST_VERSION}; use one release of weightcache for both"
        )
    sizes = [segment.size for segment in manifest.segments]
    for view in manifest.tensors:
        if problem := _problem(view, sizes):
            raise ProtocolError(f"the manifest's tensor {view.name!r} {problem}; restart the keeper")


def _problem(view: pb.TensorView, sizes: Sequence[int]) -> str | None:
    shape, strides = view.shape[:], view.strides[:]
    if view.dtype not in ITEM_BYTES:
        return f"has the unknown dtype {view.dtype!r}"
    if len(shape) != len(strides):
        return "has a different number of sizes and strides"
    if view.offset % ITEM_BYTES[view.dtype]:
        return "is not aligned"
    if view.segment >= len(sizes):
        return "is in a segment that does not exist"
    if view.offset + span_bytes(view.dtype, shape, strides) > sizes[view.segment]:
        return "reaches past the end of its segment"
    return None
