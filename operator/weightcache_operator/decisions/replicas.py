"""Which daemon pods to make and to remove."""

import itertools
from collections.abc import Iterator

from weightcache_operator.api.core import PodBody
from weightcache_operator.api.names import PEERS_ANNOTATION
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
from weightcache_operator.decisions.gpu_claims import claims_are_free, decide_gpu_claims
from weightcache_operator.decisions.memory import host_memory, resize_daemons
from weightcache_operator.decisions.rollout import due_for_replacement, surplus
from weightcache_operator.decisions.seeding import seed_peers
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.installation import Installation
from weightcache_operator.pods.daemon import daemon_pod

_UNWATCHED_SECONDS = 5  # nodes and ResourceClaims send no events


def decide_replicas(snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    cache = snapshot.cache
    if cache is None or cache.spec.in_engine_pod or not snapshot.wiring(cache).possible:
        return
    yield from groups.end_together(snapshot)
    wiring, image = snapshot.wiring(cache), installation.operator_image
    peers, known = seed_peers(snapshot), host_memory(snapshot, cache)

    def pod(index: int) -> PodBody:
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
        yield from decide_gpu_claims(snapshot, cache, indices, installation.device_class)
    if indices:
        yield EnsureToken(cache)
    yield from (Create(pod(index)) for index in indices)
    for leader in snapshot.current_replicas:
        for place in groups.vacancies(snapshot, cache, leader):
            its_peers = seed_peers(snapshot, place.node_rank)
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


def _finished(snapshot: Snapshot) -> Iterator[Action]:
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            left = replica.seconds_until_replaced(snapshot.taken)
            yield Wake(left) if left > 0 else Delete(replica.body, "Finished", "its keeper will not restart")


def _free_indices(snapshot: Snapshot, cache: WeightCache) -> Iterator[int]:
    taken = {replica.index for replica in snapshot.replicas if not replica.has_own_keeper}
    return (at for at in itertools.count() if at not in taken and claims_are_free(snapshot, cache, at))
