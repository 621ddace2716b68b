"""Attaching: take a lease, fetch and check the manifest, map the segments and make the tensors."""

from __future__ import annotations

import _thread
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar

from weightcache.checkpoint import identity
from weightcache.checkpoint.identity import OtherCommit
from weightcache.client import accounting, turn
from weightcache.client.lease import Lease, count_miss
from weightcache.client.options import AttachOptions, Mode, OnLoss
from weightcache.engines.registry import SERVERS
from weightcache.errors import CacheMissError, DeviceError, ProtocolError, SettingsError, UnavailableError
from weightcache.memory import devices, transports
from weightcache.memory.host_tier import HOOK, Offload
from weightcache.memory.host_tier import check as check_offload
from weightcache.memory.host_tier.shard import HostShard, Pages
from weightcache.memory.views import make_tensors
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, engine_of
from weightcache.protocol.framing import RANK_NEEDED
from weightcache.protocol.sockets import SocketDir
from weightcache.tuning import caches, tables

if TYPE_CHECKING:
    import torch

log = logging.getLogger("weightcache")

ModuleT = TypeVar("ModuleT", bound="torch.nn.Module")
# Gives a phrase for each way in which the cached shard is not the one that is wanted.
Check = Callable[[pb.ManifestReply, identity.OnCopy], list[str]]


class _OutdatedError(Exception):
    """The keeper has not confirmed an unchecked grant."""


@dataclass(frozen=True, eq=False)
class Attachment:
    """One rank of one component. Its tensors stay valid after this object is gone, also in a forked child."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    manifest: pb.Manifest = field(repr=False)
    # None of them in copy mode.
    segments: tuple[torch.Tensor, ...] = field(repr=False)
    device: torch.device
    # Only for a shard that is shared from the host tier.
    _host: HostShard | None = field(default=None, repr=False)

    @property
    def runs_on(self) -> torch.device:
        """Where a module on these weights computes: `device`, or the GPU of a host-tier shard."""
        return self._host.runs_on if self._host else self.device

    @property
    def moved_bytes(self) -> int:
        """How much the hooks have copied from the host tier so far."""
        return self._host.moved_bytes if self._host else 0

    @property
    def nbytes(self) -> int:
        """The size of the shared memory."""
        return manifests.resident_bytes(self.manifest)

    @property
    def traits(self) -> Traits:
        """What decided these tensors."""
        return Traits.of(self.manifest.fingerprint)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's data lies in the shared memory, and so is no copy."""
        from weightcache.memory.slots import local_part

        address = local_part(tensor).data_ptr()
        return tensor.device == self.device and any(
            0 <= address - segment.data_ptr() < len(segment) for segment in self.segments
        )

    def load_tuning(self) -> bool:
        """Give FlashInfer the keeper's tuning tables. False if there are none that this process can use.

        `attach` does this itself where FlashInfer is already imported.
        """
        return tables.load(self.manifest.preparation, self.runs_on)

    def assign(self, module: ModuleT, *, offload: Offload = "layers") -> ModuleT:
        """Give these tensors to a module like the published one, which may be on the meta device.

        Each parameter and buffer needs a cached tensor of its shape, or this raises CacheMissError and
        changes nothing. Tie weights first.

        From the host tier the weights reach the GPU for each call, and so do its inputs. With `"layers"` only
        the running layer and the next are there. Use `"whole"` for a model that reads a layer's weights from
        outside that layer. Such a module runs eagerly and one call at a time, and cannot be captured in a
        CUDA graph, copied deeply or moved to another device or dtype. Its class is a subclass of its own.
        Weights that you replace are not moved, so call `model.to(model.device)` afterwards. torch's recurrent
        layers keep their last copy on the GPU.
        """
        fill(module, self, offload)
        return module


def fill(
    module: torch.nn.Module,
    cache: Attachment,
    offload: Offload,
    choose: Callable[[], Mapping[str, torch.Tensor]] | None = None,
) -> None:
    """Give a module its tensors, and the hooks that their tier needs. `choose` gives them other names."""
    from weightcache.memory import slots

    check_offload(offload)
    if host := cache._host:
        host.prepare()
    tensors, waits = choose() if choose else cache.tensors, host.locate if host else None
    slots.assign(module, tensors, trainable=not cache.segments, waits=waits)
    if not choose:
        slots.add_missing(module, tensors)
    if host or HOOK in vars(module):
        from weightcache.memory.host_tier import hooks

        hooks.remove(module)
        if host:
            hooks.install(module, host, offload)


def attach(
    socket_dir: str | os.PathLike[str] | None = None,
    *,
    component: str = manifests.DEFAULT_COMPONENT,
    rank: int | None = None,
    timeout: float | None = None,
    wanted: Wanted | None = None,
    mode: Mode = "share",
    release: bool = False,
    on_loss: OnLoss | None = None,
) -> Attachment:
    """Map a keeper's weights, which must not be written to. They stay mapped while any tensor refers to them.

    `rank` defaults to the only one, or else to the one on torch's current GPU. With `wanted`, weights of
    another fingerprint raise CacheMissError.

    `timeout` is how many seconds to wait for the keeper to appear and become ready. It defaults to
    WEIGHTCACHE_TIMEOUT. With neither, a keeper must appear within 3 s and may load for any time. If it stops
    meanwhile, its successor has 30 s to appear.

    `mode="copy"` gives private, writable tensors. `release` then asks the keeper to free its own, which it
    declines if another engine has them, or with `--no-release`, as under Kubernetes.

    `on_loss`, or else WEIGHTCACHE_ON_LOSS, is what to do if the keeper of `ipc` memory dies: "exit" with
    status 75, which is the default, "continue" at your own risk, or a function to call.
    """
    options = AttachOptions.resolve(mode, release, on_loss, timeout)
    check = partial(identity.differences_from, wanted) if wanted else None
    start, began = partial(attaching, socket_dir, component, rank), time.monotonic()
    if not (check or options.copy):  # then it can be mapped while the keeper looks at its files
        with suppress(_OutdatedError), start(options, check, may_be_unchecked=True) as attachment:
            return attachment
    left = options.timeout and max(options.timeout - (time.monotonic() - began), 0)
    with start(replace(options, timeout=left), check) as attachment:
        return attachment


@contextmanager
def attaching(
    socket_dir: str | os.PathLike[str] | None,
    component: str,
    rank: int | None,
    options: AttachOptions,
    check: Check | None,
    prepare: Callable[[pb.Manifest], None] | None = None,
    may_be_unchecked: bool = False,
) -> Iterator[Attachment]:
    """`prepare` runs while the device starts. The cache is released only if the block ends well."""
    folder = SocketDir.locate(socket_dir)
    acquire = partial(_acquire, folder, component, rank, options.timeout, may_be_unchecked)
    lease = _checked_lease(folder, component, acquire, check)
    manifest = lease.published.manifest
    try:
        with _counting_misses(folder, "Incompatible"):
            if prepare:
                with devices.starting(manifests.engine_device(manifest)):
                    prepare(manifest)
            attachment = map_shard(lease.published, lease.descriptors, lease, options.copy)
            if not lease.is_current():
                raise _OutdatedError
            yield attachment
    except BaseException:
        lease.close()  # now, not whenever the traceback is let go
        raise
    lease.note_hit()
    turn.note_attached(folder, manifest.key)
    caches.follow(manifest.preparation)
    dies_with_keeper, is_server = not lease.descriptors, engine_of(manifest.fingerprint) in SERVERS
    if not options.copy:
        accounting.note(lease, folder, manifest, attachment.segments)
        if not is_server:
            from weightcache.client import frozen

            frozen.guard_process(attachment.device)
        lease.hold(options.on_loss if dies_with_keeper else None)
    elif (released := lease.hand_off(options.release)) is None and dies_with_keeper:
        raise UnavailableError(f"the keeper at {folder.path} died while its weights were copied; try again")
    elif options.release and not released:
        log.warning("the keeper at %s keeps its weights: they are leased, or it never releases", folder.path)
    if "flashinfer" in sys.modules and not is_server:  # those load their own
        attachment.load_tuning()


@contextmanager
def _counting_misses(folder: SocketDir, reason: str) -> Iterator[None]:
    try:
        yield
    except CacheMissError as miss:
        count_miss(folder, reason, miss)
        raise


def _checked_lease(
    folder: SocketDir, component: str, acquire: Callable[[str], Lease], check: Check | None
) -> Lease:
    moved_to = ""
    while True:
        with _counting_misses(folder, "NotCached"):
            lease = acquire(moved_to)
        with ExitStack() as unless_hit, _counting_misses(folder, "OtherWeights"):
            unless_hit.callback(lease.close)
            if not (check and (found := check(lease.published, lease.note_copy))):
                unless_hit.pop_all()
                return lease
            if moved_to or not isinstance(found[0], OtherCommit):
                raise CacheMissError(
                    f"component {component!r} at {folder.path} holds other weights: {'; '.join(found)}"
                )
            moved_to = found[0].commit


def _acquire(
    folder: SocketDir,
    component: str,
    rank: int | None,
    timeout: float | None,
    may_be_unchecked: bool,
    moved_to: str,
) -> Lease:
    if rank is not None and not (isinstance(rank, int) and 0 <= rank < 1 << 32):
        raise SettingsError(f"the rank must be a whole number, 0 or more, not {rank!r}")
    asking = partial(pb.Acquire, component=component, may_be_unchecked=may_be_unchecked, moved_to=moved_to)
    try:
        return Lease(folder, asking(rank=rank), timeout, _get_ready)
    except CacheMissError as error:
        if error.reason != RANK_NEEDED:
            raise
    # Only now, as asking torch for its GPU starts CUDA.
    return Lease(folder, asking(device=devices.current_id()), timeout)


def _get_ready() -> None:
    """While the keeper wakes. The first call of the driver is slow."""
    if not caches.software_key.cache_info().currsize:
        _thread.start_new_thread(caches.software_key, ())  # which goes on while the driver maps
    if "torch" in sys.modules:
        import torch  # which waits for another thread's import

        if torch.cuda.is_initialized():
            with suppress(DeviceError):
                devices.current_id()


def peek(folder: SocketDir, component: str, rank: int, timeout: float | None) -> pb.Manifest:
    """Waits as an attach does, and maps nothing."""
    with closing(Lease(folder, pb.Acquire(component=component, rank=rank), timeout)) as lease:
        return lease.published.manifest


def map_shard(
    reply: pb.ManifestReply, descriptors: Sequence[int], lease: Lease | None = None, copy: bool = False
) -> Attachment:
    import torch

    manifest = reply.manifest
    segments, pages = _map_segments(reply, descriptors, lease)
    device = segments[0].device
    if copy and manifest.runs_on:
        device = torch.device(devices.torch_name(manifest.runs_on))
    tensors = make_tensors(manifest, segments, copy, device)
    host = HostShard(manifest, pages, segments, tensors) if pages and not copy else None
    return Attachment(MappingProxyType(tensors), manifest, () if copy else segments, device, host)


def _map_segments(
    reply: pb.ManifestReply, descriptors: Sequence[int], lease: Lease | None
) -> tuple[tuple[torch.Tensor, ...], list[Pages]]:
    """The pages are those of a host-tier shard."""
    manifest = reply.manifest
    handles: Sequence[transports.Handle] = descriptors or reply.ipc_handles
    if not handles or len(handles) != len(manifest.segments):
        raise ProtocolError(
            f"the keeper sent {len(handles)} handles for {len(manifest.segments)} segments; restart it"
        )
    device = devices.find(manifest.device)
    transport = transports.create(manifest.transport, device)
    pages: list[Pages] = []

    def map_one(handle: transports.Handle, size: int) -> torch.Tensor:
        if manifest.runs_on and manifest.transport == "memfd":
            pages.append(Pages(int(handle), size))
            mapping = transports.Mapping(pages[-1].address, pages[-1].close)
        else:
            mapping = transport.map(handle, size)
        return device.wrap(mapping.address, size, partial(_unmap, mapping, lease))

    return tuple(map(map_one, handles, (segment.size for segment in manifest.segments))), pages


def _unmap(mapping: transports.Mapping, lease: Lease | None) -> None:
    """Takes the lease only to keep it open until now."""
    mapping.close()
