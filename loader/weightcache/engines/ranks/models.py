"""How one shard holds all the models that a rank loads: its target, and any drafts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weightcache.engines.replay.record import LoadRecord
from weightcache.protocol import messages as pb

if TYPE_CHECKING:
    import torch

    from weightcache.client.attachment import Attachment

# A role is TARGET, or a draft's name in the shard.
TARGET = ""
_JOINT = "::"


def tensor_name(role: str, path: str) -> str:
    return f"{role}{_JOINT}{path}" if role else path


def weights_of(cache: Attachment, role: str) -> dict[str, torch.Tensor]:
    parts = ((name.rpartition(_JOINT), tensor) for name, tensor in cache.tensors.items())
    return {path: tensor for (owner, _, path), tensor in parts if owner == role}


def record_of(manifest: pb.Manifest, role: str) -> LoadRecord | None:
    text = manifest.engine_data.get(tensor_name(role, "record"))
    return LoadRecord.decode(text) if text else None


def store_record(manifest: pb.Manifest, role: str, record: LoadRecord) -> None:
    manifest.engine_data[tensor_name(role, "record")] = record.encode()
