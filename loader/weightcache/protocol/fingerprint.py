"""All that decides a shard's tensors, and how two sets of it differ."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any

from weightcache.protocol import messages as pb

HUB_SCHEME = "hf://"
PVC_SCHEME = "pvc://"
OCI_SCHEME = "oci://"
S3_SCHEME, GCS_SCHEME = STORE_SCHEMES = ("s3://", "gs://")
COMMIT = re.compile("[0-9a-f]{40}")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
# Keys of a config that say who saved it, and nothing about the model.
_PROVENANCE = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})
_KIND = "model_type"
_MAX_SHOWN = 200  # characters of one value


@dataclass(frozen=True, kw_only=True)
class Traits:
    """None leaves a field unsaid."""

    # Of the checkpoint's bytes.
    digest: str | None = None
    # Of the code that was run to load it: a model's own, or a custom engine's.
    code_digest: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    architecture: str | None = None
    # The checkpoint's config.json.
    config: Mapping[str, Any] | None = None
    dtype: str | None = None
    quantization: str | None = None
    quantization_config: Mapping[str, Any] | None = None
    kv_cache_dtype: str | None = None
    # By what they compute, such as {"moe": "cutlass"}.
    kernel_backends: Mapping[str, str] | None = None
    tensor_parallel_size: int | None = None
    tensor_parallel_rank: int | None = None
    pipeline_parallel_size: int | None = None
    pipeline_parallel_rank: int | None = None
    expert_parallel_size: int | None = None
    expert_parallel_rank: int | None = None
    data_parallel_size: int | None = None
    data_parallel_rank: int | None = None
    gpu_architecture: str | None = None

    @classmethod
    def of(cls, fingerprint: pb.Fingerprint) -> Traits:
        """Skips any that a later release has added."""
        stored = fingerprint.traits
        return Traits(**{name: json.loads(stored[name]) for name in _NAMES if name in stored})

    def encode(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in _NAMES}
        return {name: _as_json(value) for name, value in values.items() if value is not None}


def engine_of(fingerprint: pb.Fingerprint) -> str:
    """Without the cost of parsing the other traits."""
    return str(json.loads(fingerprint.traits.get("engine", '""')))


@dataclass(frozen=True, kw_only=True)
class Wanted(Traits):
    """What an engine asks for. A field left at None accepts whatever is cached."""

    # A folder, a file or a hub name.
    model: str | None = None
    revision: str | None = None


_NAMES = [field.name for field in fields(Traits)]
UNSHARDED = Traits(**{name: int(name.endswith("size")) for name in _NAMES if "_parallel_" in name})  # type: ignore[arg-type]


def split_hub_name(model: str) -> tuple[str, str | None]:
    """The repository and the revision in `[hf://]NAME[@REVISION]`."""
    name, _, revision = model.removeprefix(HUB_SCHEME).partition("@")
    return name, revision or None


def origin(fingerprint: pb.Fingerprint) -> str:
    """The same for every rank of one checkpoint."""
    return f"{Traits.of(fingerprint).digest} {fingerprint.source.companions}"


def differences(wanted: Traits, cached: pb.Fingerprint) -> list[str]:
    """One phrase for each field that differs, with both values."""
    return [
        found
        for name, value in wanted.encode().items()
        for found in compare(name, json.loads(value), json.loads(cached.traits.get(name, "null")))
    ]


def compare(field: str, wanted: Any, cached: Any) -> Iterator[str]:
    """JSON values, key by key. A missing key differs from a null: it means the model's default."""
    if isinstance(wanted, dict) and isinstance(cached, dict):
        keys = (wanted.keys() | cached.keys()) - _PROVENANCE
        if _KIND in wanted and _KIND in cached and wanted[_KIND] != cached[_KIND]:
            keys = {_KIND}  # dozens of others then differ, and would bury it
        for key in sorted(keys):
            yield from compare(f"{field}.{key}", wanted.get(key, ...), cached.get(key, ...))
    elif wanted != cached and _show(wanted, True) != _show(cached, True):  # the second is for NaN
        sides = [_show(each, quoted=False) for each in (wanted, cached)]
        if sides[0].strip() == sides[1].strip():
            sides = [_show(each, quoted=True) for each in (wanted, cached)]
        alike = sum(takewhile(bool, map(str.__eq__, *sides)))
        start = 0 if alike < _MAX_SHOWN else alike - _MAX_SHOWN // 2
        yield phrase(field, *("..." * bool(start) + side[start : start + _MAX_SHOWN] for side in sides))


def phrase(field: str, wanted: str, cached: str) -> str:
    return f"{field}: wanted {wanted}, cached {cached}"


def as_json_value(value: Any) -> Any:
    return json.loads(_as_json(value))


def _as_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else str(other).removeprefix("torch.")

    return json.dumps(value, default=plain)


def _show(value: Any, quoted: bool) -> str:
    if value is ... or value is None:
        return "unset" if value is ... else "none"
    return value if isinstance(value, str) and not quoted else json.dumps(value)
