"""The shards that this process maps, which torch's allocator does not count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from weightcache.client.lease import Lease
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir

if TYPE_CHECKING:
    import torch


class Mapped(NamedTuple):
    folder: SocketDir
    key: pb.ShardKey
    device: torch.device
    # The addresses of each segment.
    spans: list[range]
    on_host_tier: bool


_mapped: WeakKeyDictionary[Lease, Mapped] = WeakKeyDictionary()


def note(lease: Lease, folder: SocketDir, manifest: pb.Manifest, segments: Sequence[torch.Tensor]) -> None:
    spans = [range(each.data_ptr(), each.data_ptr() + len(each)) for each in segments]
    _mapped[lease] = Mapped(folder, manifest.key, segments[0].device, spans, bool(manifest.runs_on))


def shard_of(tensor: torch.Tensor) -> Mapped | None:
    """The one whose memory a plain tensor lies in."""
    address = tensor.data_ptr()
    for each in _mapped.copy().values():
        if each.device == tensor.device and any(address in span for span in each.spans):
            return each
    return None


def external_bytes(device: torch.device | str | int | None = None) -> int:
    """The size of the shards that this process maps on a device, which torch's allocator does not count.

    Each counts once, with tensors rounded as that allocator does. One in the host tier counts for "cpu".
    """
    import torch

    found = _mapped.copy().values()
    sizes = {(each.device, each.key.SerializeToString()): sum(map(len, each.spans)) for each in found}
    if device is None or not sizes:
        return sum(sizes.values())
    wanted = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if wanted == torch.device("cuda") and torch.cuda.is_initialized():
        wanted = torch.device("cuda", torch.cuda.current_device())
    return sum(size for (place, _), size in sizes.items() if place == wanted)
