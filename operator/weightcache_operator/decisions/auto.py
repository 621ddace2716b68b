"""The cache that the label's value `auto` asks for."""

from collections.abc import Iterator

from weightcache_operator.api.names import API_VERSION, KIND
from weightcache_operator.api.spec import Access
from weightcache_operator.decisions.actions import Action, Create, Delete
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.pods.gpus import is_given_gpus
from weightcache_operator.pods.ownership import is_going
from weightcache_operator.pods.workloads import auto_cache, uses_cache


def decide_auto(snapshot: Snapshot) -> Iterator[Action]:
    cache, body = snapshot.cache, snapshot.target
    if body is None or is_going(body):
        return
    if cache is None:
        engine = next((each for each in snapshot.engines if each.live and each.workload), None)
        if engine and engine.workload:
            as_sidecar = snapshot.access is Access.SAME_CONTAINER and _can_host_keeper(engine)
            yield Create(auto_cache(engine.workload, body, as_sidecar))
    elif cache.spec.target_ref and not (snapshot.engines or snapshot.replicas):
        is_ours = any(each.get("uid") == body["metadata"]["uid"] for each in cache.metadata.owner_references)
        if is_ours and not uses_cache(cache.spec.target_ref, body, cache.metadata.name):
            own = {"apiVersion": API_VERSION, "kind": KIND, "metadata": cache.metadata.to_json()}
            yield Delete(own, "Unused", "its workload has lost the label")


def _can_host_keeper(engine: EnginePod) -> bool:
    """Placement cannot be changed, so none is chosen under which admission would refuse the pod."""
    fits_one_pod = bool((asked := engine.asked) and asked.gpus and asked.nodes == 1 and not asked.devices)
    containers = engine.body["spec"]["containers"]
    hosts = list(filter(is_given_gpus, containers)) or containers[:1]
    return fits_one_pod and all(each.get("command") for each in hosts)
