"""The last stage: builders free their workspaces or exit, and NVML says whether that worked."""

import asyncio
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass

from weightcache.errors import WeightCacheError
from weightcache.memory.devices import gpu_ids
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import engine_device, resident_bytes
from weightcache.protocol.status import ConditionType, format_bytes
from weightcache.tasks import all_of
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.keeper.builds.pool import BuilderPool
from weightcache_daemon.keeper.shards import Shard

HELD = "WorkspaceHeld"
_SETTLE_SECONDS = 5.0  # a killed builder's children are reaped by others, and can be slower to go
_SLACK_BYTES = 4 << 20  # the driver takes pages of its own as it goes


@dataclass(frozen=True)
class ExporterUse:
    """What is held by the builder that stays, as the owner of ipc memory."""

    pid: int
    weight_bytes: int
    swept: pb.Swept


@dataclass(frozen=True)
class Footprint:
    """Who may hold memory for one shard."""

    device: str
    marks: Set[str]
    exporter: ExporterUse | None


async def run(pool: BuilderPool) -> None:
    before = await pool.measure()
    footprints = await all_of(_sweep(pool, shard) for shard in pool.shards)
    await pool.dismiss([worker for shard in pool.shards for worker in pool.workers_of(shard)])
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        after = await pool.measure()
        results = [judge(footprint, before, after) for footprint in footprints]
        if not (held := next((each.verdict for each in results if not each.verdict.status), None)):
            break
        if time.monotonic() >= deadline:
            raise WeightCacheError(held.message, reason=held.reason)
        await asyncio.sleep(0.1)
    for shard, result in zip(pool.shards, results, strict=True):
        shard.manifest.preparation.clean_up.CopyFrom(result)


async def _sweep(pool: BuilderPool, shard: Shard) -> Footprint:
    writable = shard.published if shard.exporter else None  # ipc memory cannot be mapped read-only
    for worker in pool.workers_of(shard):
        await worker.ask(pb.BuilderOrder(action=Action.SWEEP, resident=writable))
    exporter = None
    if shard.exporter:
        report, _ = await shard.exporter.ask(pb.BuilderOrder(action=Action.SWEEP))
        exporter = ExporterUse(shard.exporter.pid, resident_bytes(shard.manifest), report.swept)
    return Footprint(engine_device(shard.manifest), pool.marks_of(shard), exporter)


def judge(footprint: Footprint, before: pb.Readings, after: pb.Readings) -> pb.CleanUp:
    """Only the shard's own processes decide, so others may use the GPU as they like meanwhile."""
    had, has = (
        {each.pid: each.used_bytes for each in readings.holders if each.builder in footprint.marks}
        for readings in (before, after)
    )
    exporter = footprint.exporter
    # From a PID namespace of our own, NVML's processes may be none that we can see.
    is_seen = exporter.pid in had.keys() & has.keys() if exporter else bool(had)
    is_seen = is_seen and footprint.device in after.used_bytes
    weights = exporter.weight_bytes if exporter else 0
    result = pb.CleanUp(
        before_bytes=max(sum(had.values()) - weights, 0) if is_seen else None,
        after_bytes=max(sum(has.values()) - weights, 0) if is_seen else None,
        device_before_bytes=before.used_bytes.get(footprint.device),
        device_after_bytes=after.used_bytes.get(footprint.device),
    )
    reason, message = _verdict(exporter, had, has)
    message += _figures(result) if gpu_ids([footprint.device]) else ""
    result.verdict.CopyFrom(
        pb.Condition(
            type=ConditionType.WORKSPACE_RELEASED, status=reason != HELD, reason=reason, message=message
        )
    )
    return result


def _verdict(exporter: ExporterUse | None, had: Mapping[int, int], has: Mapping[int, int]) -> tuple[str, str]:
    for pid in sorted(has.keys() - {exporter and exporter.pid}):
        held = f"process {pid}, which a builder started, still holds {format_bytes(has[pid])} of GPU memory"
        return HELD, f"{held}; end it, and have your function wait for what it starts"
    if not exporter:
        return "BuilderExited", "the builder has exited, which freed all but the weights"
    kept = exporter.swept.after_bytes
    if exporter.pid in had.keys() & has.keys():  # the driver must have got back what torch had
        kept = max(kept, exporter.swept.before_bytes - (had[exporter.pid] - has[exporter.pid]))
    if kept > _SLACK_BYTES:
        held = f"the builder still holds {format_bytes(kept)} of GPU memory through torch"
        return HELD, f"{held}; keep no GPU tensor in the engine's function, or use the vmm transport"
    return "ExporterIdle", "the builder stays with its CUDA context, and has no workspace"


def _figures(result: pb.CleanUp) -> str:
    if result.HasField("before_bytes"):
        what, before, after = "beyond the weights", result.before_bytes, result.after_bytes
    elif result.HasField("device_before_bytes") and result.HasField("device_after_bytes"):
        what, before, after = "on the whole GPU", result.device_before_bytes, result.device_after_bytes
    else:
        return " (not measured, as NVML does not answer)"
    return f" (NVML: {format_bytes(before)} {what} before, {format_bytes(after)} after)"
