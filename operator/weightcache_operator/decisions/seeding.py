"""Which replicas a new keeper may fetch its tuning tables from."""

from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.pods.keeper import status_address

_MAX_PEERS = 3  # each that is dead costs a new replica seconds


def seed_peers(snapshot: Snapshot, node_rank: int = 0) -> str:
    """Ready replicas with tuning tables. One of an older spec often has the same shapes."""
    addresses = [
        status_address(pod.status["podIP"])
        for pod in snapshot.pods_of(*snapshot.current_replicas, *snapshot.outdated_replicas)
        if pod.node_rank == node_rank and pod.ready and pod.keeper
        if any(shard.tuning.tables or shard.tuning.entries for shard in pod.keeper.shards)
    ]
    return ",".join(addresses[:_MAX_PEERS])
