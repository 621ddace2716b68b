"""Addresses that stay the same while the memory behind them goes and comes, as CUDA graphs need."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from weightcache.errors import DeviceError
from weightcache.memory import devices
from weightcache.memory.devices.host import Host
from weightcache.memory.libc import libc

if TYPE_CHECKING:
    import torch

_MOST_PIECES = 128
_WAIT_SECONDS, _RETRY_SECONDS = 5.0, 0.005
_FIXED, _NO_ACCESS = 0x10, 0  # mmap's MAP_FIXED and PROT_NONE, which Python lacks


class Addresses(Protocol):
    granule: int

    def reserve(self, size: int) -> int: ...

    def back(self, addresses: Sequence[int], size: int) -> Callable[[], None]:
        """Maps one new piece of memory at each address. Calling the result frees it."""


class Reservation:
    """At first one small piece of memory repeats all along it. So any access works, and none is kept."""

    def __init__(self, device: devices.Device, size: int) -> None:
        self._addresses = _addresses_of(device)
        self._size = _rounded(size, self._addresses.granule)
        piece = _rounded(-(-size // _MOST_PIECES), self._addresses.granule)
        self._start = self._addresses.reserve(_rounded(size, piece))
        self._free = self._addresses.back(range(self._start, self._start + size, piece), piece)
        self.bytes: torch.Tensor = device.wrap(self._start, size, lambda: None)
        self.bytes[:piece].zero_()

    def release(self) -> None:
        """Any access is then a fault."""
        self._free()

    def fill(self) -> None:
        """Gives it zeroed memory of its whole size. Call it after `release`."""
        self._free = self._back_whole()
        self.bytes.zero_()

    def _back_whole(self) -> Callable[[], None]:
        """The driver can put off freeing a dead process's memory until after that has been reaped."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                return self._addresses.back([self._start], self._size)
            except DeviceError as error:
                if error.reason != DeviceError.OUT_OF_MEMORY or time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)


class _HostAddresses:
    granule = mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        return _map(None, size, _NO_ACCESS, mmap.MAP_ANONYMOUS)

    def back(self, addresses: Sequence[int], size: int) -> Callable[[], None]:
        with open(libc.memfd_create(b"weightcache-reserved", 0), "wb") as memory, ExitStack() as undo:
            memory.truncate(size)
            for address in addresses:
                _map(address, size, mmap.PROT_READ | mmap.PROT_WRITE, _FIXED, memory.fileno())
                undo.callback(_map, address, size, _NO_ACCESS, _FIXED | mmap.MAP_ANONYMOUS)
            return undo.pop_all().close


def _addresses_of(device: devices.Device) -> Addresses:
    if isinstance(device, Host):
        return _HostAddresses()
    from weightcache.memory.devices.gpu import Gpu
    from weightcache.memory.transports.vmm import Vmm

    assert isinstance(device, Gpu)
    return Vmm(device)


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    mapped: int = libc.mmap(address, size, protection, flags | mmap.MAP_SHARED, descriptor, 0)
    if mapped == -1:
        raise DeviceError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}; check the limits")
    return mapped


def _rounded(size: int, step: int) -> int:
    return size + -size % step
