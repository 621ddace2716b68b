"""One mapping of a host-tier shard, and what all the modules on it have in common."""

from __future__ import annotations

import logging
import mmap
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from weightcache.errors import DeviceError
from weightcache.memory import devices
from weightcache.memory.devices.host import HOST_ID
from weightcache.memory.transports.memfd import Memfd, map_pinnable
from weightcache.protocol import messages as pb

if TYPE_CHECKING:
    import torch

log = logging.getLogger("weightcache")

_READ_ONLY = 8  # CU_MEMHOSTREGISTER_READ_ONLY


class Pages:
    """A mapped segment that can be pinned."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._size = size + -size % mmap.PAGESIZE
        self._obstacle: str | None = None
        self._unpin: Callable[[], None] | None = None
        try:
            self._mapping = map_pinnable(descriptor, size)
        except (OSError, DeviceError) as error:
            self._obstacle = f"no shared mapping: {error}"
            self._mapping = Memfd().map(descriptor, size)
        self.address = self._mapping.address

    def pin(self, gpu_id: str) -> None:
        if self._obstacle:  # pinning a private mapping would copy every page
            raise DeviceError(self._obstacle)
        if gpu_id == HOST_ID:
            return
        from weightcache.memory.devices.gpu import Gpu, call, driver

        gpu = Gpu(gpu_id)
        with gpu.current():
            call(driver.cuMemHostRegister, self.address, self._size, _READ_ONLY)
        self._unpin = gpu.when_idle(partial(call, driver.cuMemHostUnregister, self.address))

    def close(self) -> None:
        try:
            if self._unpin:
                self._unpin()
        finally:
            self._mapping.close()


class HostShard:
    def __init__(
        self,
        manifest: pb.Manifest,
        pages: Sequence[Pages],
        segments: Sequence[torch.Tensor],
        tensors: dict[str, torch.Tensor],
    ) -> None:
        self.segments = segments
        self.moved_bytes = 0
        self._manifest, self._pages, self._tensors = manifest, pages, tensors
        self._lock = threading.Lock()
        self._is_prepared = False

    @cached_property
    def runs_on(self) -> torch.device:
        import torch

        return torch.device(devices.torch_name(self._manifest.runs_on))

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        """The segment and the offset of a tensor that lies in the shared memory."""
        if tensor.is_cpu and tensor.numel() and not hasattr(tensor, "to_local"):
            for index, segment in enumerate(self.segments):
                if 0 <= (offset := tensor.data_ptr() - segment.data_ptr()) < len(segment):
                    return index, offset
        return None

    def count(self, moved_bytes: int) -> None:
        with self._lock:
            self.moved_bytes += moved_bytes

    def prepare(self) -> None:
        """Once, before the first module is given the tensors."""
        with self._lock:
            if not self._is_prepared:
                self._settle_private_tensors()
                self._is_prepared = True
                self._pin()

    def _settle_private_tensors(self) -> None:
        """They stay on the GPU, so no write to them is lost. Whole storages move, which keeps ties."""
        import torch

        storages: dict[int, torch.UntypedStorage] = {}
        settled = {}
        with torch.inference_mode(False):
            for name, tensor in self._tensors.items():
                if self.locate(tensor):
                    continue
                if not tensor.numel():  # its storage may be a whole segment
                    settled[name] = tensor.to(self.runs_on)
                    continue
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in storages:
                    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                    storages[storage.data_ptr()] = memory.to(self.runs_on, copy=True).untyped_storage()
                settled[name] = torch.empty(0, dtype=tensor.dtype, device=self.runs_on).set_(
                    storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
                )
        self._tensors.update(settled)

    def _pin(self) -> None:
        try:
            for each in self._pages:
                each.pin(self._manifest.runs_on)
        except DeviceError as error:
            log.warning(
                "cannot pin the weights of %r (%s), so they reach the GPU several times slower; "
                "check that /proc is mounted and that the driver can pin read-only memory",
                self._manifest.key.component,
                str(error),
            )
