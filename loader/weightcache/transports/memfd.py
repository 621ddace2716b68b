"""Host memory in a sealed memfd."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import warnings
from typing import TYPE_CHECKING

from weightcache.errors import DeviceError
from weightcache.transports.base import Allocation, Handle

if TYPE_CHECKING:
    import torch

_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


class _Mapping(mmap.mmap):
    keep: object


class Memfd:
    def allocate(self, size: int) -> Allocation:
        descriptor = os.memfd_create("weightcache", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        writable = mmap.mmap(descriptor, size)

        def export() -> Handle:
            writable.close()  # the write seal is refused while a writable mapping exists
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _SEALS)
            return descriptor

        return Allocation(ctypes.addressof(ctypes.c_char.from_buffer(writable)), export)

    def map(self, handle: Handle, size: int, keep: object) -> torch.Tensor:
        import torch

        try:
            # Still the same pages. Linux before 6.7 refuses any MAP_SHARED of a write-sealed file.
            mapping = _Mapping(int(handle), size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        except (OSError, ValueError) as error:
            raise DeviceError(f"cannot map a segment of {size} bytes: {error}") from error
        mapping.keep = keep
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(mapping, dtype=torch.uint8)
