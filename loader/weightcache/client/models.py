"""How one shard holds all the models that a rank loads: its target, and any drafts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weightcache.protocol import messages as pb
from weightcache.replay.record import Record

if TYPE_CHECKING:
    import torch

    from weightcache.attachment import Attachment

# A role is TARGET, or a draft's name in the shard.
TARGET = ""
_JOINT = "::"


def tensor_name(role: str, path: str) -> str:
    return f"{role}{_JOINT}{path}" if role else path


def weights_of(cache: Attachment, role: str) -> dict[str, torch.Tensor]:
    parts = ((name.rpartition(_JOINT), tensor) for name, tensor in cache.tensors.items())
    return {path: tensor for (owner, _, path), tensor in parts if owner == role}


def record_of(manifest: pb.Manifest, role: str) -> Record | None:
    text = manifest.engine_data.get(tensor_name(role, "record"))
    return Record.decode(text) if text else None


def store_record(manifest: pb.Manifest, role: str, record: Record) -> None:
    manifest.engine_data[tensor_name(role, "record")] = record.encode()
