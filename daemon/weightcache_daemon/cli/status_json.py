"""A keeper's status as `weightcache status --json` gives it."""

from typing import Any

from weightcache.protocol import messages as pb
from weightcache.protocol.status import stage_seconds


def _placement(placement: pb.Placement) -> dict[str, Any]:
    return {
        "reason": placement.reason,
        "message": placement.message,
        "tiers": dict(sorted(placement.tiers.items())),
        "capacity_bytes": placement.capacity_bytes,
        "reserve_bytes": placement.reserve_bytes,
        "estimated_bytes": placement.estimated_bytes,
        "measured_bytes": placement.measured_bytes if placement.HasField("measured_bytes") else None,
    }


def as_json(status: pb.Status) -> dict[str, Any]:
    """Written out, because protobuf's own JSON drops zeros and quotes large numbers."""
    config = status.config
    return {
        "ready": status.ready,
        "stage": status.stage,
        "version": status.version,
        "model": config.model,
        "revision": config.revision,
        "engine": config.engine,
        "transport": config.transport,
        "gpus": list(config.gpus),
        "resident_bytes": sum(shard.resident_bytes for shard in status.shards),
        "host_bytes": status.host_bytes,
        "placement": _placement(status.placement) if status.HasField("placement") else None,
        "leases": status.leases,
        "attaches": [
            {"result": each.result, "reason": each.reason, "count": each.count} for each in status.tallies
        ],
        "progress": {"done_bytes": status.progress.done_bytes, "total_bytes": status.progress.total_bytes},
        "stage_seconds": stage_seconds(status),
        "shards": [
            {
                "component": shard.key.component,
                "rank": shard.key.rank,
                "generation": shard.key.generation,
                "model": shard.model,
                "digest": shard.digest,
                "device": shard.device,
                "tier": shard.tier,
                "parked": shard.parked,
                "leases": shard.leases,
                "retired": shard.retired,
                "resident_bytes": shard.resident_bytes,
                "tensors": shard.tensors,
                "segments": shard.segments,
                "tuning": {
                    "entries": shard.tuning.entries,
                    "profiled": shard.tuning.profiled,
                    "token_counts": list(shard.tuning.token_counts),
                },
                "clean_up": {
                    field.name: value
                    for field, value in shard.clean_up.ListFields()
                    if field.name.endswith("_bytes")
                },
            }
            for shard in status.shards
        ],
        "conditions": [
            {"type": each.type, "status": each.status, "reason": each.reason, "message": each.message}
            for each in status.conditions
        ],
    }
