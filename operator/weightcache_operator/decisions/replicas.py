"""Which daemon pods and socket volumes to make and to remove."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from weightcache_operator.api.names import PEERS_ANNOTATION
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete, EnsureToken, SetPeers
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.specs import sockets
from weightcache_operator.specs.daemon import daemon_pod, status_address

# A pod that its kubelet refuses would otherwise be made again in a tight loop. The resync comes back to it.
_REPLACE_AFTER = timedelta(seconds=30)
_MAX_PEERS = 3  # each that is dead costs a new replica seconds


@dataclass(frozen=True)
class Installation:
    operator_image: str
    # The folder on each node under which the node agent makes socket folders.
    node_root: str


def decide_replicas(snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    """A deleted cache's pods and claim are the garbage collector's to remove, so it needs no finalizer."""
    yield from _unused_volumes(snapshot)
    cache = snapshot.cache
    if cache is None:
        return
    yield from _unwanted_replicas(snapshot, cache)

    volumes = {volume["metadata"]["name"]: volume for volume in snapshot.volumes}
    volume = volumes.get(sockets.volume_name(cache))
    if volume is None:
        yield Create(sockets.volume(cache, installation.node_root))
    if snapshot.claim is None:
        yield Create(sockets.claim(cache))
    elif snapshot.claim_is_stale:
        return

    peers = _peers(snapshot)
    missing = sorted(set(range(cache.spec.replicas)) - {replica.index for replica in snapshot.replicas})
    if missing:
        yield EnsureToken(cache)
    for index in missing:
        yield Create(daemon_pod(cache, index, installation.operator_image, peers))
    for replica in snapshot.current_replicas:
        if replica.keeper is None and (replica.annotation(PEERS_ANNOTATION) or "") != peers:
            yield SetPeers(replica, peers)


def _peers(snapshot: Snapshot) -> str:
    """Ready replicas with tuning tables. One of an older spec often has the same shapes."""
    current = {replica.uid for replica in snapshot.current_replicas}
    addresses = [
        status_address(replica.status["podIP"])
        for replica in sorted(snapshot.own_replicas, key=lambda each: each.uid not in current)
        if replica.ready and replica.keeper and any(shard.tuning.tables for shard in replica.keeper.shards)
    ]
    return ",".join(addresses[:_MAX_PEERS])


def _unused_volumes(snapshot: Snapshot) -> Iterator[Action]:
    """A volume has no namespace, so it cannot have the cache as its owner."""
    wanted = snapshot.cache and sockets.volume_name(snapshot.cache)
    claimed = snapshot.claim and snapshot.claim["spec"].get("volumeName")
    for volume in snapshot.volumes:
        name = volume["metadata"]["name"]
        released = volume.get("status", {}).get("phase") == "Released"  # and so never bound again
        if "deletionTimestamp" not in volume["metadata"] and (released or name not in (wanted, claimed)):
            yield Delete(volume, "Unused", "its claim is gone")


def _unwanted_replicas(snapshot: Snapshot, cache: WeightCache) -> Iterator[Action]:
    current = snapshot.current_replicas
    outdated = []
    for replica in snapshot.own_replicas:
        if replica.terminating or replica in current:
            continue
        if replica.finished:
            if replica.age(snapshot.taken) >= _REPLACE_AFTER:
                yield Delete(replica.body, "Finished", "its keeper will not be restarted")
        elif snapshot.claim_is_stale:
            yield Delete(replica.body, "ClaimDeleted", "it holds a socket volume that is being deleted")
        elif replica.index >= cache.spec.replicas:
            yield Delete(replica.body, "ScaledDown", f"the cache has {cache.spec.replicas} replicas")
        else:
            outdated.append(replica)

    # Serving replicas go one at a time, and only while all others serve, so a bad spec stops after one.
    broken = [replica for replica in outdated if not replica.ready]
    all_serve = sum(replica.ready for replica in [*current, *outdated]) == cache.spec.replicas
    for replica in outdated[:1] if all_serve else broken:
        yield Delete(replica.body, "Outdated", "the spec has changed")
