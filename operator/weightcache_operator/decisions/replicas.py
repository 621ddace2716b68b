"""Which daemon pods, and claims on their GPUs, to make and to remove."""

import itertools
from collections.abc import Iterator

from weightcache_operator.api.names import PEERS_ANNOTATION, Object
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions import groups
from weightcache_operator.decisions.actions import (
    Action,
    Annotate,
    Create,
    Delete,
    EnsureToken,
    Replace,
    Wake,
)
from weightcache_operator.decisions.memory import host_memory, resize_daemons
from weightcache_operator.decisions.rollout import due_for_replacement, surplus
from weightcache_operator.decisions.snapshot import Snapshot, is_going
from weightcache_operator.installation import Installation
from weightcache_operator.specs import gpus
from weightcache_operator.specs.daemon import daemon_pod
from weightcache_operator.specs.keeper import status_address
from weightcache_operator.specs.ownership import controller_uid

_MAX_PEERS = 3  # each that is dead costs a new replica seconds
_UNWATCHED_SECONDS = 5  # nodes and ResourceClaims send no events


def decide_replicas(snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    cache = snapshot.cache
    if cache is None or cache.spec.in_engine_pod or not snapshot.wiring(cache).possible:
        return
    yield from groups.end_together(snapshot)
    peers, known = seed_peers(snapshot), host_memory(snapshot, cache)

    def pod(index: int) -> Object:
        wiring, image = snapshot.wiring(cache), installation.operator_image
        host_bytes = known.bytes if known else 0
        return daemon_pod(cache, index, wiring, image, snapshot.taken, peers, host_bytes=host_bytes)

    yield from _finished(snapshot)
    live = [replica for replica in snapshot.own_replicas if replica.live]
    if snapshot.claim_is_stale:
        yield from (Delete(each.body, "ClaimDeleted", "its socket volume is being deleted") for each in live)
        return
    yield from resize_daemons(snapshot, cache)
    if extra := surplus(snapshot, cache):
        message = f"the cache has {cache.spec.replicas} replicas"
        yield from (Delete(each.body, "ScaledDown", message) for each in extra)
    else:
        for each in due_for_replacement(snapshot, cache):
            # A pod with no keeper running would end at once, and take its engines whatever their budget.
            yield Replace(each, pod(each.index), tuple(() if each.keeper else snapshot.occupants(each)))

    # A terminating pod still counts, as it still has its GPUs.
    missing = groups.may_start(snapshot, cache, max(cache.spec.replicas - len(snapshot.own_replicas), 0))
    indices = list(itertools.islice(_free_indices(snapshot, cache), missing))
    if snapshot.access is Access.DRA:
        yield from _gpu_claims(snapshot, cache, indices, installation.device_class)
    if indices:
        yield EnsureToken(cache)
    yield from (Create(pod(index)) for index in indices)
    for leader in snapshot.current_replicas:
        for place in groups.vacancies(snapshot, cache, leader):
            wiring, its_peers = snapshot.wiring(cache), seed_peers(snapshot, place.node_rank)
            image = installation.operator_image
            yield Create(daemon_pod(cache, leader.index, wiring, image, snapshot.taken, its_peers, place))
    for replica in snapshot.current_replicas:
        if replica.keeper is None and (replica.annotation(PEERS_ANNOTATION) or "") != peers:
            yield Annotate(replica, PEERS_ANNOTATION, peers)
    if any(
        replica.terminating
        for replica in snapshot.replicas
        if replica.node_rank or replica in snapshot.own_replicas
    ):
        yield Wake(_UNWATCHED_SECONDS)


def seed_peers(snapshot: Snapshot, node_rank: int = 0) -> str:
    """Ready replicas with tuning tables. One of an older spec often has the same shapes."""
    addresses = [
        status_address(pod.status["podIP"])
        for replica in (*snapshot.current_replicas, *snapshot.outdated_replicas)
        for pod in (replica, *snapshot.followers(replica))
        if pod.node_rank == node_rank and pod.ready and pod.keeper
        if any(shard.tuning.tables or shard.tuning.entries for shard in pod.keeper.shards)
    ]
    return ",".join(addresses[:_MAX_PEERS])


def _finished(snapshot: Snapshot) -> Iterator[Action]:
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            left = replica.seconds_until_replaced(snapshot.taken)
            yield Wake(left) if left > 0 else Delete(replica.body, "Finished", "its keeper will not restart")


def _free_indices(snapshot: Snapshot, cache: WeightCache) -> Iterator[int]:
    """Not one whose claim an engine still holds, which would tie the new pod to that engine's node."""
    taken = {replica.index for replica in snapshot.replicas if not replica.has_own_keeper}
    held = {engine.claim for engine in snapshot.engines if engine.node and not engine.finished}
    for index in itertools.count():
        names = _claim_names(cache, index)
        claims = filter(None, map(snapshot.gpu_claims.get, names))
        if (
            index not in taken
            and held.isdisjoint(names)
            and all(_is_reusable(each, cache) for each in claims)
        ):
            yield index


def _claim_names(cache: WeightCache, index: int) -> list[str]:
    return [gpus.claim_name(cache.metadata.name, index, rank) for rank in range(cache.spec.nodes)]


def _is_reusable(claim: Object, cache: WeightCache) -> bool:
    is_ours = controller_uid(claim) == cache.metadata.uid
    return is_ours and not is_going(claim) and gpus.count_of(claim) == cache.spec.gpus


def _gpu_claims(
    snapshot: Snapshot, cache: WeightCache, new: list[int], device_class: str
) -> Iterator[Action]:
    indices = [*new, *(replica.index for replica in snapshot.current_replicas)]
    wanted = [name for index in indices for name in _claim_names(cache, index)]
    used = {replica.claim for replica in snapshot.replicas}
    for name, claim in snapshot.gpu_claims.items():
        if name not in wanted and name not in used and not is_going(claim):
            yield Delete(claim, "Unused", "its daemon pod is gone")
    for name in wanted:
        if name not in snapshot.gpu_claims:
            yield Create(gpus.claim(cache, name, device_class))
