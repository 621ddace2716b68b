"""The ways in which a segment's memory is allocated, handed over and mapped."""

from weightcache.errors import ProtocolError
from weightcache.memory.devices import Device
from weightcache.memory.transports.base import Allocation, Handle, Mapping, Transport
from weightcache.memory.transports.memfd import Memfd

__all__ = ["DEVICE_KINDS", "PINNED", "Allocation", "Handle", "Mapping", "Transport", "create"]

# The kind of device that each transport serves. The first of a kind is its default.
DEVICE_KINDS = {"vmm": "cuda", "ipc": "cuda", "memfd": "cpu"}
# Host memory that the CUDA driver owns, for parked shards. No engine gets it.
PINNED = "pinned"


def create(name: str, device: Device) -> Transport:
    if name == "memfd":
        return Memfd()
    if name in (*DEVICE_KINDS, PINNED):
        from weightcache.memory.devices.gpu import Gpu
        from weightcache.memory.transports.ipc import Ipc
        from weightcache.memory.transports.vmm import Vmm

        if isinstance(device, Gpu):
            return Ipc(device) if name == "ipc" else Vmm(device, on_host=name == PINNED)
    raise ProtocolError(
        f"this loader has no transport {name!r} for {device.id}; use the keeper's release of weightcache"
    )
