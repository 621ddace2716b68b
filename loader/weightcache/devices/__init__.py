"""Where weights live. Only this package and the transports ask whether there is a GPU."""

import os

from weightcache.devices.base import Device, Lane
from weightcache.devices.host import HOST_ID, Host

__all__ = ["Device", "Lane", "choose", "find", "gpu_ids", "present_kind"]

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg")


def present_kind() -> str:
    """`cuda` or `cpu`, decided with no call to a driver."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "cuda" if not hidden and any(map(os.path.exists, _DRIVER_NODES)) else "cpu"


def choose(kind: str) -> str:
    """The id of the first device of a kind."""
    if kind == "cpu":
        return HOST_ID
    from weightcache.devices.gpu import visible_gpus

    return visible_gpus()[0]


def gpu_ids(device_id: str) -> list[str]:
    return [] if device_id == HOST_ID else [device_id]


def find(device_id: str) -> Device:
    if device_id == HOST_ID:
        return Host()
    from weightcache.devices.gpu import Gpu

    return Gpu(device_id)
