"""What NVML says of the GPUs: which there are, and who holds their memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightcache.protocol.status import format_bytes, printable

_WORTH_TELLING_BYTES = 1 << 30
_MOST_NAMED = 5


def describe(gpus: Iterable[str], known_bytes: int = 0) -> list[str]:
    """A sentence for each GPU on which much more than `known_bytes` is in use. NVML may tell of none."""
    sentences = []
    for nvml in _nvml():
        with suppress(nvml.NVMLError):
            for gpu in gpus:
                memory = nvml.nvmlDeviceGetMemoryInfo(handle := nvml.nvmlDeviceGetHandleByUUID(gpu))
                if memory.used - known_bytes > _WORTH_TELLING_BYTES:
                    running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                    holders = {each.pid: each.usedGpuMemory or 0 for each in running}
                    sentences.append(_sentence(gpu, memory.used, memory.total, holders))
    return sentences


def visible(chosen: str | None) -> list[str]:
    """The GPUs that this value of CUDA_VISIBLE_DEVICES leaves. Unlike CUDA, NVML lets a process fork."""
    gpus: dict[str, str] = {}
    for nvml in _nvml():
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                gpus[str(index)] = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index))
    return [gpus.get(name, name) for name in (gpus if chosen is None else chosen.split(","))]


def _nvml() -> Iterator[Any]:
    """Yields once, or not at all where there is no NVML."""
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            yield pynvml
            pynvml.nvmlShutdown()


def _sentence(gpu: str, used: int, total: int, holders: dict[int, int]) -> str:
    largest = sorted(holders, key=holders.__getitem__, reverse=True)[:_MOST_NAMED]
    parts = [f"{format_bytes(holders[pid])} by process {pid}{_name_of(pid)}" for pid in largest]
    # NVML lists no process for memory that a descriptor holds.
    if (rest := used - sum(holders.values())) > _WORTH_TELLING_BYTES:
        parts.append(f"{format_bytes(rest)} by cached weights, or by processes in other containers")
    state = "is full, with" if used > 0.9 * total else "has"
    return f"{gpu} {state} {format_bytes(used)} of {format_bytes(total)} in use: {', '.join(parts)}"


def _name_of(pid: int) -> str:
    with suppress(OSError):
        words = (
            Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").split()
        )
        return f" ({printable(' '.join(words))[:80]})"
    return ""
