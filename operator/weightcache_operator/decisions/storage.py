"""Which socket volumes and claims to make and to remove."""

from collections.abc import Iterable, Iterator, Sequence

from weightcache_operator.api.names import Object
from weightcache_operator.decisions.actions import Action, Create, Delete, Unprotect
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.pods import sockets
from weightcache_operator.pods.ownership import is_going


def decide_storage(snapshot: Snapshot, node_root: str, release: Object | None) -> Iterator[Action]:
    """A deleted cache's claim is the garbage collector's to remove, so the cache needs no finalizer."""
    cache, claim = snapshot.cache, snapshot.socket_claim
    wanted = cache and sockets.volume_name(cache)
    yield from _unused(snapshot.volumes, wanted, claim and claim["spec"].get("volumeName"))
    if claim and is_going(claim):
        # Kubernetes keeps a claim for finished pods too, and deleting those would lose their logs.
        holders = [
            pod for pod in (*snapshot.replicas, *snapshot.engines) if pod.node and not pod.has_own_keeper
        ]
        protected = sockets.PROTECTION in claim["metadata"].get("finalizers", ())
        if protected and holders and all(pod.finished for pod in holders):
            yield Unprotect(claim)
    if cache is None or cache.spec.in_engine_pod:
        return
    if all(volume["metadata"]["name"] != wanted for volume in snapshot.volumes):
        yield Create(sockets.volume(cache, node_root, release))
    if claim is None:
        yield Create(sockets.claim(cache))


def unbound_volumes(volumes: Sequence[Object]) -> Iterator[Delete]:
    """For a namespace that cannot be read. Any that is still wanted is made again once it can."""
    return _unused(volumes, *(each["metadata"]["name"] for each in volumes if _phase(each) == "Bound"))


def _unused(volumes: Iterable[Object], *in_use: object) -> Iterator[Delete]:
    for volume in volumes:
        released = _phase(volume) == "Released"  # and so never bound again
        if not is_going(volume) and (released or volume["metadata"]["name"] not in in_use):
            yield Delete(volume, "Unused", "its claim is gone")


def _phase(volume: Object) -> object:
    return volume.get("status", {}).get("phase")
