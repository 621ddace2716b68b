"""The ways in which a segment's memory is allocated, handed over and mapped."""

from weightcache.devices import Device
from weightcache.errors import ProtocolError
from weightcache.transports.base import Allocation, Handle, Mapping, Transport
from weightcache.transports.memfd import Memfd

__all__ = ["DEVICE_KINDS", "Allocation", "Handle", "Mapping", "Transport", "create"]

# The kind of device that each transport serves. The first of a kind is its default.
DEVICE_KINDS = {"vmm": "cuda", "ipc": "cuda", "memfd": "cpu"}


def create(name: str, device: Device) -> Transport:
    if name == "memfd":
        return Memfd()
    if name in DEVICE_KINDS:
        from weightcache.devices.gpu import Gpu
        from weightcache.transports.ipc import Ipc
        from weightcache.transports.vmm import Vmm

        if isinstance(device, Gpu):
            return Vmm(device) if name == "vmm" else Ipc(device)
    raise ProtocolError(f"this loader has no transport {name!r} for {device.id}; upgrade weightcache")
