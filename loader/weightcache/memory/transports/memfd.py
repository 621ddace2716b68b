"""Host memory in a sealed memfd."""

import ctypes
import errno
import fcntl
import mmap
import os

from weightcache.errors import DeviceError
from weightcache.memory.libc import libc
from weightcache.memory.transports.base import Allocation, Handle, Mapping

# By number, and through libc: conda's Pythons are built without these names and os.memfd_create.
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEALS = 0b1111  # against more seals, shrinking, growing and writing
_CREATE_FLAGS = 0b11  # MFD_CLOEXEC and MFD_ALLOW_SEALING


class Memfd:
    def allocate(self, size: int) -> Allocation:
        descriptor: int = libc.memfd_create(b"weightcache", _CREATE_FLAGS)
        if descriptor < 0:
            raise DeviceError(f"cannot make a memfd: {os.strerror(ctypes.get_errno())}; check the limits")
        os.ftruncate(descriptor, size)
        writable = _map(descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)

        def export() -> Handle:
            writable.close()  # the write seal is refused while a writable mapping exists
            fcntl.fcntl(descriptor, _ADD_SEALS, _SEALS)
            return descriptor

        return Allocation(writable.address, export)

    def map(self, handle: Handle, size: int) -> Mapping:
        descriptor = int(handle)
        _check(descriptor, size)
        # Still the same pages. Linux before 6.7 refuses any MAP_SHARED of a write-sealed file.
        return _map(descriptor, size, mmap.PROT_READ, mmap.MAP_PRIVATE)


def map_pinnable(descriptor: int, size: int) -> Mapping:
    """A shared mapping, whose pages CUDA pins where they are. Any Linux allows one of a read-only file."""
    _check(descriptor, size)
    read_only = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        return _map(read_only, size, mmap.PROT_READ, mmap.MAP_SHARED)
    finally:
        os.close(read_only)


def _check(descriptor: int, size: int) -> None:
    try:
        sealed = fcntl.fcntl(descriptor, _GET_SEALS) & _SEALS == _SEALS
    except OSError:
        sealed = False
    if not sealed or os.fstat(descriptor).st_size != size:
        raise DeviceError(f"a segment's descriptor is not a sealed memfd of {size} bytes; restart the keeper")


def _map(descriptor: int, size: int, protection: int, flags: int) -> Mapping:
    address = libc.mmap(None, size, protection, flags, descriptor, 0)
    if address == -1:
        code = ctypes.get_errno()
        raise DeviceError(
            f"cannot map a segment of {size} bytes: {os.strerror(code)}; check the memory limits",
            reason=DeviceError.OUT_OF_MEMORY if code == errno.ENOMEM else None,
        )
    return Mapping(address, lambda: libc.munmap(address, size))
