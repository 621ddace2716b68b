"""Engine pods that have a keeper of their own."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from weightcache_operator.api import names
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Annotate, Ensure, EnsureToken, Evict, Start, Wake
from weightcache_operator.decisions.pods import EnginePod
from weightcache_operator.decisions.replicas import seed_peers
from weightcache_operator.decisions.rollout import due_for_replacement
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.specs import gpus

# A StatefulSet makes a successor only once its pod has gone, and between the two all looks well.
_SETTLE = timedelta(seconds=5)


def start_sidecars(
    snapshot: Snapshot, cache: WeightCache, waiting: Sequence[EnginePod], device_class: str
) -> Iterator[Action]:
    if waiting:
        yield EnsureToken(cache)
        if snapshot.access is Access.DRA:
            yield Ensure(gpus.template(cache, device_class))
    yield from (Start(engine, seed_peers(snapshot)) for engine in waiting)


def tend_sidecars(snapshot: Snapshot) -> Iterator[Action]:
    for replica in snapshot.replicas:
        awaits_gpus = replica.annotation(names.ACCESS_ANNOTATION) == Access.DEVICE_PLUGIN
        if (
            replica.has_own_keeper
            and awaits_gpus
            and replica.gpus
            and not replica.annotation(names.GPUS_ANNOTATION)
        ):
            yield Annotate(replica, names.GPUS_ANNOTATION, ",".join(replica.gpus))

    cache = snapshot.cache
    if cache and cache.spec.in_engine_pod and (due := due_for_replacement(snapshot, cache)):
        status = cache.status
        steady = status.replicas == len(snapshot.own_replicas) and status.last_scale_time
        if steady and snapshot.taken - datetime.fromisoformat(steady) >= _SETTLE:
            yield from (Evict(each, "Outdated", "its WeightCache's spec has changed") for each in due)
        else:
            yield Wake(1)
