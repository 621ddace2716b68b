"""Which daemon pods to make, to change and to remove."""

import itertools
import json
from collections.abc import Iterator

from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions import groups
from weightcache_operator.decisions.actions import (
    Action,
    Create,
    Delete,
    EnsureKey,
    Guard,
    Retag,
    Wake,
    after,
)
from weightcache_operator.decisions.gpu_claims import GpuClaims
from weightcache_operator.decisions.health import lacks_config
from weightcache_operator.decisions.idle import Idle
from weightcache_operator.decisions.memory import host_memory, resize_daemons
from weightcache_operator.decisions.rollout import surplus
from weightcache_operator.decisions.scaling import Scaling
from weightcache_operator.decisions.scouting import decide_scout, scouted_node
from weightcache_operator.decisions.seeding import seed_peers
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import Pod, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.pods.daemon import daemon_pod, prefer_node, tags
from weightcache_operator.pods.selectors import PREFERRED

_UNWATCHED_SECONDS = 5  # nodes and ResourceClaims send no events


def decide_replicas(snapshot: Snapshot, installation: Installation) -> Iterator[Action]:
    cache = snapshot.cache
    if cache is None or cache.spec.in_engine_pod:
        return
    yield from groups.end_together(snapshot)
    yield from _finished(snapshot)
    if snapshot.claim_is_stale:
        message = "its socket volume is being deleted"
        yield from (Delete(each.body, "ClaimDeleted", message) for each in snapshot.live_replicas)
        return
    yield from resize_daemons(snapshot, cache)
    scaling = Scaling(snapshot, cache)
    if extra := surplus(snapshot, cache):
        message = f"the cache has {cache.spec.replicas} replicas"
        yield from (Delete(each.body, "ScaledDown", message) for each in extra)
    else:
        yield from Idle(snapshot, cache, scaling).remove()
    yield from _make(snapshot, cache, scaling.missing, installation)
    yield from _keep_up(snapshot, cache)
    yield from decide_scout(snapshot, cache, installation)
    if any(each.terminating for each in snapshot.replicas if each.node_rank or each in snapshot.own_replicas):
        yield Wake(_UNWATCHED_SECONDS)


def _make(
    snapshot: Snapshot, cache: WeightCache, missing: list[Asked | None], installation: Installation
) -> Iterator[Action]:
    standing = [
        (each, asked)
        for each in snapshot.current_replicas
        if (asked := snapshot.asked_for(each)) or not cache.spec.target_ref
    ]
    is_gathering = any(
        groups.lacks_nodes(snapshot, cache.completed_by(asked).spec, leader) for leader, asked in standing
    )
    claims = GpuClaims(snapshot, cache, installation.device_class)
    new = _by_free_index(snapshot, cache, missing, claims, is_gathering)
    yield from claims.decide(new | {leader.index: asked for leader, asked in standing})
    if new or any(each.live and lacks_config(each) for each in snapshot.replicas):
        yield EnsureKey(cache)

    image, now, known = installation.operator_image, snapshot.taken, host_memory(snapshot, cache)
    for count, (index, asked) in enumerate(new.items(), len(snapshot.live_replicas)):
        wiring, peers = snapshot.wiring(cache.completed_by(asked).spec), seed_peers(snapshot)
        pod = daemon_pod(cache, index, wiring, image, now, peers, None, known.bytes if known else 0, asked)
        if count >= cache.spec.replicas and not asked:
            pod["metadata"]["annotations"][names.EXTRA_ANNOTATION] = "true"
        if count == len(snapshot.live_replicas) and snapshot.scout and (node := scouted_node(snapshot)):
            pod["metadata"]["annotations"][names.SCOUT_ANNOTATION] = snapshot.scout.uid
            # The scout has weighed the user's own preferences, which could outweigh ours.
            pod["spec"].get("affinity", {}).get("nodeAffinity", {}).pop(PREFERRED, None)
            prefer_node(pod["spec"], node)
        elif node := _node_of_its_claims(pod, snapshot):
            prefer_node(pod["spec"], node)
        yield Create(pod)
    for leader, asked in standing:
        yield from groups.make_followers(snapshot, cache, leader, asked, installation)


def _by_free_index(
    snapshot: Snapshot, cache: WeightCache, missing: list[Asked | None], claims: GpuClaims, is_gathering: bool
) -> dict[int, Asked | None]:
    """One group at a time takes its nodes, or the leaders could take them all and no group ever form."""
    new: dict[int, Asked | None] = {}
    for asked in missing:
        whole = cache.completed_by(asked)
        if snapshot.wiring(whole.spec).possible and (whole.spec.nodes == 1 or not (is_gathering or new)):
            taken = {*new, *(each.index for each in snapshot.replicas)}
            unused = (at for at in itertools.count() if at not in taken)
            new[next(at for at in unused if claims.are_free(at, asked))] = asked
    return new


def _node_of_its_claims(pod: PodBody, snapshot: Snapshot) -> str | None:
    """Only for one that takes over. Most volumes attach to one node at a time."""
    one_of_each = {each.workload: each for each in snapshot.engines}
    is_rolling = any(each.rolls_with(one_of_each[each.workload]) for each in snapshot.engines)
    claims = Pod(pod).volume_claims
    nodes = {each.node for each in snapshot.live_replicas if claims & each.volume_claims}
    return nodes.pop() if len(nodes) == 1 and (snapshot.outdated_replicas or is_rolling) else None


def _keep_up(snapshot: Snapshot, cache: WeightCache) -> Iterator[Action]:
    """What changes on a daemon pod that stays."""
    peers = seed_peers(snapshot)
    for replica in snapshot.current_replicas:
        if replica.keeper is None and (replica.annotation(names.PEERS_ANNOTATION) or "") != peers:
            yield Retag(replica, {names.PEERS_ANNOTATION: peers})
        for each in snapshot.pods_of(replica):
            yield from _retag(each, cache.spec)
    for replica in (each for each in snapshot.replicas if each.live):
        if (is_used := bool(snapshot.engines_of(replica))) != bool(replica.label(names.GUARD_LABEL)):
            yield Guard(replica, is_used)
        if replica.annotation(names.EXTRA_ANNOTATION) and len(snapshot.live_replicas) <= cache.spec.replicas:
            yield Retag(replica, {names.EXTRA_ANNOTATION: None})


def _retag(replica: Replica, spec: Spec) -> Iterator[Retag]:
    try:
        before = json.loads(replica.annotation(names.TAGS_ANNOTATION) or "{}")
        gone = {kind: dict.fromkeys(before.get(kind, ())) for kind in ("labels", "annotations")}
    except (ValueError, AttributeError, TypeError):  # somebody has edited it
        gone = {"labels": {}, "annotations": {}}
    gone["annotations"][names.TAGS_ANNOTATION] = None
    wanted = {kind: gone[kind] | given for kind, given in tags(spec).items()}
    present: names.ReadOnly = replica.body["metadata"]
    if any(present[kind].get(key) != value for kind in wanted for key, value in wanted[kind].items()):
        yield Retag(replica, wanted["annotations"], wanted["labels"])


def _finished(snapshot: Snapshot) -> Iterator[Action]:
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            left = replica.seconds_until_replaced(snapshot.taken)
            yield after(left, Delete(replica.body, "Finished", "its keeper will not restart"))
