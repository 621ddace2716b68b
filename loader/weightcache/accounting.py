"""The weights that this process uses and that torch's allocator does not count."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from weightcache.lease import Lease
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import resident_bytes

if TYPE_CHECKING:
    import torch


class _Mapped(NamedTuple):
    shard: tuple[str, str, int]
    device: torch.device
    size: int


_mapped: WeakKeyDictionary[Lease, _Mapped] = WeakKeyDictionary()


def note(lease: Lease, manifest: pb.Manifest, device: torch.device) -> None:
    key = manifest.key
    _mapped[lease] = _Mapped((key.generation, key.component, key.rank), device, resident_bytes(manifest))


def external_bytes(device: torch.device | str | int | None = None) -> int:
    """The size of the shards that this process maps, on one device or on all. Each counts once.

    Add it to `torch.cuda.memory_allocated()` for what a load from disk would have allocated.
    """
    import torch

    shards = set(_mapped.copy().values())
    if device is None or not shards:
        return sum(each.size for each in shards)
    wanted = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if wanted == torch.device("cuda") and torch.cuda.is_initialized():
        wanted = torch.device("cuda", torch.cuda.current_device())
    return sum(each.size for each in shards if each.device == wanted)
