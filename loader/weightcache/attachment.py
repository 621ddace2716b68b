"""Attaching: take a lease, fetch the manifest, map the segments and make the tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from weightcache import devices, rpc, transports
from weightcache.errors import CacheMissError, ProtocolError, SettingsError
from weightcache.lease import Lease
from weightcache.protocol import fingerprint
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_MANIFEST
from weightcache.protocol.sockets import TIMEOUT_VARIABLE, SocketDir

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Attachment:
    """One rank of one component, mapped. Its tensors stay valid after this object is gone."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    manifest: pb.Manifest = field(repr=False)
    segments: tuple[torch.Tensor, ...] = field(repr=False)
    device: torch.device

    @property
    def nbytes(self) -> int:
        return manifests.resident_bytes(self.manifest)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's data lies in the shared memory, and so is no copy."""
        return tensor.device == self.device and any(
            0 <= tensor.data_ptr() - segment.data_ptr() < len(segment) for segment in self.segments
        )


def attach(
    socket_dir: str | os.PathLike[str] | None = None,
    *,
    component: str = manifests.DEFAULT_COMPONENT,
    rank: int = 0,
    timeout: float | None = None,
    wanted: fingerprint.Wanted | None = None,
) -> Attachment:
    """Map a keeper's weights, which must not be written to.

    `timeout` is how many seconds to wait for the keeper to appear and become ready. It defaults to
    WEIGHTCACHE_TIMEOUT. With neither, a keeper must appear within 3 s and may load for any time.
    With `wanted`, weights of another fingerprint raise CacheMissError.
    """
    if rank < 0:
        raise SettingsError(f"the rank must be 0 or more, not {rank}")
    folder = SocketDir.locate(socket_dir)
    lease = Lease(folder, pb.ShardKey(component=component, rank=rank), _seconds(timeout))
    try:
        reply = rpc.call(folder, GET_MANIFEST, pb.ManifestRequest(key=lease.key))
        manifest = reply.manifest
        manifests.check(manifest)
        if wanted and (found := fingerprint.differences(wanted, manifest.fingerprint)):
            raise CacheMissError(f"the keeper at {folder.path} holds other weights: {'; '.join(found)}")
        segments = _map_segments(reply, lease)
        tensors = _make_views(manifest, segments)
    except BaseException:
        lease.close()  # now, not whenever the traceback is let go
        raise
    return Attachment(MappingProxyType(tensors), manifest, segments, segments[0].device)


def _seconds(timeout: float | None) -> float | None:
    given = os.environ.get(TIMEOUT_VARIABLE) or None if timeout is None else timeout
    if given is None:
        return None
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise SettingsError(f"timeout and {TIMEOUT_VARIABLE} take a number of seconds, not {given!r}")
    return seconds


def _map_segments(reply: pb.ManifestReply, lease: Lease) -> tuple[torch.Tensor, ...]:
    manifest = reply.manifest
    handles: Sequence[transports.Handle] = lease.descriptors or reply.ipc_handles
    if not handles or len(handles) != len(manifest.segments):
        raise ProtocolError(
            f"the keeper sent {len(handles)} handles for {len(manifest.segments)} segments; restart it"
        )
    device = devices.find(manifest.device)
    transport = transports.create(manifest.transport, device)

    def map_one(handle: transports.Handle, size: int) -> torch.Tensor:
        mapping = transport.map(handle, size)
        return device.wrap(mapping.address, size, partial(_unmap, mapping, lease))

    return tuple(map(map_one, handles, (segment.size for segment in manifest.segments)))


def _unmap(mapping: transports.Mapping, lease: Lease) -> None:
    """Takes the lease only to keep it open until now."""
    mapping.close()


def _make_views(manifest: pb.Manifest, segments: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    import torch

    typed: dict[tuple[int, str], torch.Tensor] = {}
    tensors = {}
    for view in manifest.tensors:
        key = view.segment, view.dtype
        if key not in typed:
            if not hasattr(torch, view.dtype):
                raise CacheMissError(f"{view.name} is {view.dtype}, which torch {torch.__version__} lacks")
            typed[key] = segments[view.segment].view(getattr(torch, view.dtype))
        start = view.offset // manifests.ITEM_BYTES[view.dtype]
        tensors[view.name] = typed[key].as_strided(view.shape[:], view.strides[:], start)
    return tensors
