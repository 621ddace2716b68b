"""From every rank's probes to one placement, and the words for it. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Placed, Tier, format_bytes
from weightcache_daemon.keeper.placement.estimate import Probe, blocking_size, estimate
from weightcache_daemon.keeper.placement.promotion import Candidate, GpuBudget, promote, reserve_bytes


@dataclass(frozen=True)
class RankProbes:
    gpu: str
    probes: Sequence[Probe]


def decide(
    ranks: Sequence[RankProbes], gpus: Mapping[str, GpuBudget], candidates: Sequence[Candidate], workload: int
) -> pb.Placement:
    """Each of `gpus` counts only the weights that are there already."""
    on_host = dict.fromkeys((each.name for each in candidates), Tier.HOST)
    probes = [probe for rank in ranks for probe in rank.probes]
    estimates = [(rank.gpu, found) for rank in ranks if (found := estimate(rank.probes, workload))]
    if (failed := blocking_size(probes, workload)) or len(estimates) < len(ranks):
        size = failed or min(probe.size for probe in probes)
        why = f"the warm-up ran out of GPU memory at size {size}, and the workload is {workload}"
        return unmoved(Placed.BLOCKED, why, on_host)

    used = Counter({name: gpu.used_bytes for name, gpu in gpus.items()})
    for name, found in estimates:
        used[name] += found.peak_bytes
    chosen = promote(
        candidates, {name: GpuBudget(gpu.capacity_bytes, used[name]) for name, gpu in gpus.items()}
    )
    for each in candidates:
        used.update(each.bytes_by_gpu if each.name in chosen else {})
    fullest = min(sorted(gpus), key=lambda name: gpus[name].capacity_bytes - used[name])
    capacity = gpus[fullest].capacity_bytes
    worst = max((found for _, found in estimates), key=lambda found: found.peak_bytes)
    left = [name for name in on_host if name not in chosen]
    said = [
        f"moved {', '.join(chosen)} to the GPU" if chosen else "nothing moved",
        *[f"no room for {', '.join(left)}"] * bool(left),
        f"at size {workload} an engine needs {format_bytes(worst.peak_bytes)} ({worst.method}), which with "
        f"the weights makes {format_bytes(used[fullest])} of {format_bytes(capacity)}, "
        f"of which {format_bytes(reserve_bytes(capacity))} is kept in reserve",
    ]
    return pb.Placement(
        reason=Placed.PROMOTED if chosen else Placed.NO_ROOM,
        message="; ".join(said),
        tiers=on_host | dict.fromkeys(chosen, Tier.GPU),
        capacity_bytes=capacity,
        reserve_bytes=reserve_bytes(capacity),
        estimated_bytes=used[fullest],
    )


def unmoved(reason: str, why: str, components: Collection[str]) -> pb.Placement:
    return pb.Placement(
        reason=reason, message=f"nothing moved: {why}", tiers=dict.fromkeys(components, Tier.HOST)
    )


def pinning(tiers: Mapping[str, str]) -> str:
    """How to get this placement with no measuring."""
    fields = [f"tier: {tiers[DEFAULT_COMPONENT]}"] if DEFAULT_COMPONENT in tiers else []
    names = sorted(tiers)
    if others := [f"{{name: {name}, tier: {tiers[name]}}}" for name in names if name != DEFAULT_COMPONENT]:
        fields.append(f"components: [{', '.join(others)}]")
    flags = " ".join(f"--tier {name}={tiers[name].lower()}" for name in names)
    return f"To pin this, set {{{', '.join(fields)}}} in the spec, or {flags}"
