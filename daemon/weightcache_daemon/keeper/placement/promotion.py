"""Chooses which `Auto` components move to the GPU. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_USUAL_RESERVE = 4 << 30


@dataclass(frozen=True)
class Candidate:
    name: str
    # What its weights would add to each GPU that it uses.
    bytes_by_gpu: Mapping[str, int]
    # The copying from the host that ends once it is resident.
    saved_bytes: int


@dataclass(frozen=True)
class GpuBudget:
    capacity_bytes: int
    # The weights that are there already, and the estimated peak.
    used_bytes: int


def reserve_bytes(capacity: int) -> int:
    """Left free for what a warm-up does not show, such as fragmentation."""
    return max(capacity // 10, min(_USUAL_RESERVE, capacity // 5))


def promote(candidates: Iterable[Candidate], gpus: Mapping[str, GpuBudget]) -> tuple[str, ...]:
    """The names to move, best first. `gpus` holds every GPU that a candidate uses."""
    room = {
        name: gpu.capacity_bytes - reserve_bytes(gpu.capacity_bytes) - gpu.used_bytes
        for name, gpu in gpus.items()
    }
    promoted = []
    for candidate in sorted(candidates, key=_priority):
        if all(size <= room[gpu] for gpu, size in candidate.bytes_by_gpu.items()):
            promoted.append(candidate.name)
            for gpu, size in candidate.bytes_by_gpu.items():
                room[gpu] -= size
    return tuple(promoted)


def _priority(candidate: Candidate) -> tuple[int, int, str]:
    """Of two that save the same, the smaller leaves more room for the rest."""
    return -candidate.saved_bytes, sum(candidate.bytes_by_gpu.values()), candidate.name
