"""A stand-in for two GPUs, backed by memfds that engines can map. It shows the keeper's logic, and no CUDA.

A file in the folder $STAND_IN_FAULTS, named as a transport or as TRANSPORT-GPU, makes allocations fail with
the reason that it holds.
"""

import os
import sys
from pathlib import Path

from weightcache import DeviceError
from weightcache.memory import devices, transports
from weightcache.memory.devices.host import Host, host_facts
from weightcache.memory.transports.memfd import Memfd

GPUS = ("GPU-a", "GPU-b")


class Gpu(Host):
    def __init__(self, name):
        self.id = name


class Memory(Memfd):
    def __init__(self, name, device):
        self._names = name, f"{name}-{device.id}"

    def allocate(self, size):
        for name in self._names:
            if (fault := Path(os.environ["STAND_IN_FAULTS"], name)).exists():
                raise DeviceError("the stand-in refuses", reason=fault.read_text() or None)
        return super().allocate(size)


class Gauge:
    """Counts only what a warm-up says that it takes."""

    room, most = 1 << 62, 0

    def __init__(self, gpu_id):
        pass

    def limit(self, room_bytes):
        Gauge.room = room_bytes

    def reset(self):
        Gauge.most = 0
        return 0

    def peak(self):
        return Gauge.most


def take(size):
    if size > Gauge.room:
        raise sys.modules["torch"].OutOfMemoryError("the stand-in is full")
    Gauge.most = max(Gauge.most, size)


def _on_import(event, arguments):
    """Importing that module now would bring torch into every process."""
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("warmup/function.py"):
        from weightcache_daemon.builder.warmup import peaks

        peaks.Gauge = Gauge


def install():
    devices.choose = lambda kind, ranks: GPUS[:ranks]
    devices.current_id = lambda: GPUS[0]
    devices.torch_name = lambda name: "cpu"
    devices.facts = lambda name: devices.Facts(80 << 30, "sm_90") if name in GPUS else host_facts()
    devices.find = Gpu
    transports.create = Memory
    sys.addaudithook(_on_import)
