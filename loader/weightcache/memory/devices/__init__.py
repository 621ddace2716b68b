"""Where weights live. Only this package and the transports ask whether there is a GPU."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from weightcache.errors import DeviceError
from weightcache.memory.devices.base import Device, Digester, Facts, Lane, Place
from weightcache.memory.devices.host import HOST_ID, Host, host_facts

__all__ = [
    "Device",
    "Digester",
    "Facts",
    "Lane",
    "Place",
    "choose",
    "current_id",
    "facts",
    "find",
    "gpu_ids",
    "present_kind",
    "starting",
    "torch_name",
]

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg")


def present_kind() -> str:
    """`cuda` or `cpu`, decided with no call to a driver."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "cuda" if not hidden and any(map(os.path.exists, _DRIVER_NODES)) else "cpu"


def choose(kind: str, ranks: int) -> tuple[str, ...]:
    """A device's id for each rank. Ranks share GPUs where there are too few."""
    if kind == "cpu":
        return (HOST_ID,) * ranks
    from weightcache.memory.devices.gpu import visible_gpus

    visible = visible_gpus()
    return tuple(visible[rank % len(visible)] for rank in range(ranks))


def current_id() -> str:
    """The device that torch uses in this thread."""
    if present_kind() == "cpu":
        return HOST_ID
    import torch

    from weightcache.memory.devices.gpu import visible_gpus

    return visible_gpus()[torch.cuda.current_device()]


def gpu_ids(device_ids: Iterable[str]) -> list[str]:
    return [each for each in dict.fromkeys(device_ids) if each != HOST_ID]


def torch_name(device_id: str) -> str:
    if device_id == HOST_ID:
        return HOST_ID
    from weightcache.memory.devices.gpu import index_of

    return f"cuda:{index_of(device_id)}"


def facts(device_id: str) -> Facts:
    """Takes none of the device's memory."""
    if device_id == HOST_ID:
        return host_facts()
    from weightcache.memory.devices.gpu import gpu_facts

    return gpu_facts(device_id)


def find(device_id: str) -> Device:
    if device_id == HOST_ID:
        return Host()
    from weightcache.memory.devices.gpu import Gpu

    return Gpu(device_id)


@contextmanager
def starting(device_id: str) -> Iterator[None]:
    """Make a GPU's context, a long wait for the driver, while the block runs. `find` reports any failure."""
    import torch

    def start() -> None:
        with suppress(DeviceError):
            find(device_id)

    thread = threading.Thread(target=start, name="weightcache-context")
    thread.start()
    try:
        yield
        if device_id != HOST_ID:
            with suppress(Exception):
                torch.cuda.init()
    finally:
        thread.join()
