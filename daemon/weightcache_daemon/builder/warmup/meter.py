"""Reads GPU memory from NVML. That loads the CUDA driver, so a builder does it and not the keeper."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from weightcache.protocol import messages as pb
from weightcache_daemon.builder.orders import MARK_VARIABLE


def read(gpus: Iterable[str]) -> pb.Readings:
    readings = pb.Readings()
    try:
        import pynvml
    except ImportError:
        return readings
    try:
        pynvml.nvmlInit()
        for gpu in gpus:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
            readings.used_bytes[gpu] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.usedGpuMemory and (mark := _mark_of(process.pid)):
                    readings.holders.add(builder=mark, pid=process.pid, used_bytes=process.usedGpuMemory)
    except pynvml.NVMLError:
        readings.Clear()  # part of a reading would show no process, which passes for success
    return readings


def _mark_of(pid: int) -> str | None:
    """The environment follows a process that has left its builder's session, and is no other user's."""
    prefix = f"{MARK_VARIABLE}=".encode()
    with suppress(OSError):
        for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if variable.startswith(prefix):
                return variable.removeprefix(prefix).decode(errors="replace")
    return None
