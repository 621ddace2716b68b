"""Where a replica's components live, from what its keeper says."""

from weightcache.protocol import messages as pb
from weightcache_operator.api.status import ComponentStatus, Placement


def components_of(keeper: pb.Status) -> list[ComponentStatus]:
    shards: dict[str, list[pb.ShardStatus]] = {}
    for shard in keeper.shards:
        if not shard.retired:
            shards.setdefault(shard.key.component, []).append(shard)
    return [
        ComponentStatus(name=name, tier=ranks[0].tier or None, parked=any(each.parked for each in ranks))
        for name, ranks in shards.items()
    ]


def placement_of(keeper: pb.Status) -> Placement | None:
    if not keeper.HasField("placement"):
        return None
    said = keeper.placement
    return Placement(
        reason=said.reason,
        message=said.message,
        capacity_bytes=said.capacity_bytes or None,
        reserve_bytes=said.reserve_bytes or None,
        estimated_bytes=said.estimated_bytes or None,
        measured_bytes=said.measured_bytes or None,
    )
