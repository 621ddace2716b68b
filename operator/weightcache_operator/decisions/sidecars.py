"""Engine pods that have a keeper of their own."""

from collections.abc import Iterator, Sequence

from weightcache_operator.api import names
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Ensure, EnsureKey, Retag, Start
from weightcache_operator.decisions.seeding import seed_peers
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.pods import gpus


def start_sidecars(
    snapshot: Snapshot, cache: WeightCache, waiting: Sequence[EnginePod], device_class: str
) -> Iterator[Action]:
    if waiting:
        yield EnsureKey(cache)
        if snapshot.access is Access.DRA:
            yield Ensure(gpus.template(cache, device_class))
    yield from (Start(engine, seed_peers(snapshot)) for engine in waiting)


def tend_sidecars(snapshot: Snapshot) -> Iterator[Action]:
    for replica in snapshot.replicas:
        awaits_gpus = replica.annotation(names.ACCESS_ANNOTATION) == Access.DEVICE_PLUGIN
        is_noted = replica.annotation(names.GPUS_ANNOTATION)
        if replica.has_own_keeper and awaits_gpus and replica.gpus and not is_noted:
            devices = gpus.naming_annotations(replica.body, replica.gpus)[names.GPUS_ANNOTATION]
            yield Retag(replica, {names.GPUS_ANNOTATION: devices})
