"""Keeps the keepers' memory requests above what their weights may take in host memory."""

from collections.abc import Iterator
from functools import partial

from weightcache_operator.api.core import Container
from weightcache_operator.api.names import Object
from weightcache_operator.api.status import HostMemory
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Resize, Verdict
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods import keeper, memory
from weightcache_operator.pods.parts import containers_of
from weightcache_operator.pods.wiring import spec_hash

MEMORY_RESERVED = "MemoryReserved"
_PENDING = "Pending"
_BEING_RAISED = Verdict(False, "Resizing", "its request is being raised")
PASSING_REASONS = (_PENDING, _BEING_RAISED.reason)
# The API server's validation loses a container's claims, and then takes them for changed.
_CLAIM_REFUSAL = "only cpu and memory resources are mutable"
_KEEPER_COMMANDS = ([*keeper.PROGRAM, "serve"], [*keeper.PROGRAM, "supervise"])


def host_memory(snapshot: Snapshot, cache: WeightCache) -> HostMemory | None:
    """Only a keeper knows the size. Status remembers it between pods."""
    if not cache.spec.uses_host_memory:
        return None
    wanted, before = spec_hash(cache.spec), cache.status.host_memory
    if said := max((each.keeper.host_bytes for each in _live_pods(snapshot) if each.keeper), default=0):
        asked = next(filter(None, map(snapshot.asked_for, snapshot.current_replicas)), None)
        spec = cache.completed_by(asked).spec
        resources = _resources(snapshot.current_replicas[0])
        return HostMemory(bytes=said, request=memory.needed(spec, said, resources), spec_hash=wanted)
    return before if before and before.spec_hash == wanted else None


def resize_daemons(snapshot: Snapshot, cache: WeightCache) -> Iterator[Resize]:
    if known := host_memory(snapshot, cache):
        for replica in _live_pods(snapshot):
            if memory.should_raise(known.request, _resources(replica)):
                yield Resize(replica, _keeper_container(replica)["name"], known.request)


def memory_verdict(snapshot: Snapshot, cache: WeightCache, refusal: str | None) -> Verdict:
    """`refusal` is why the API server would not resize a pod."""
    known = host_memory(snapshot, cache)
    if known is None:
        return Verdict(False, _PENDING, "no keeper has said how much host memory the weights take")
    if not snapshot.current_replicas:
        return Verdict(False, _PENDING, "no replica runs the current spec")
    unmet = (_shortage(replica, known.request, refusal) for replica in _live_pods(snapshot))
    reserved = Verdict(True, "Reserved", f"each keeper has a memory request of at least {known.request}")
    return min(filter(None, unmet), key=lambda each: each.reason in PASSING_REASONS, default=reserved)


def _live_pods(snapshot: Snapshot) -> list[Replica]:
    """A follower parks its own ranks' weights."""
    return [each for each in snapshot.pods_of(*snapshot.current_replicas) if each.live]


def _shortage(replica: Replica, need: str, refusal: str | None) -> Verdict | None:
    checks = (_limit_too_small, partial(_request_too_small, refusal), _not_scheduled, _not_granted)
    if not (found := first_finding(checks, replica, need)):
        return None
    return Verdict(
        False, found.reason, f"{replica.name} needs {need} of memory for its keeper: {found.message}"
    )


def _limit_too_small(replica: Replica, need: str) -> Verdict | None:
    if not memory.exceeds_limit(need, resources := _resources(replica)):
        return None
    advice = _advice(replica, need, "limits")
    return Verdict(False, "LimitTooSmall", f"its limit is {resources['limits']['memory']}; {advice}")


def _request_too_small(refusal: str | None, replica: Replica, need: str) -> Verdict | None:
    if memory.is_requested(need, _resources(replica)):
        return None
    advice = _advice(replica, need, "requests")
    if replica.has_own_keeper:
        return Verdict(False, "RequestTooSmall", f"the operator resizes no engine's pod; {advice}")
    if not refusal:
        return _BEING_RAISED
    if replica.gpu_claim and _CLAIM_REFUSAL in refusal:
        why = "this Kubernetes resizes no container that has a DRA claim"
        return Verdict(False, "ResizeRefused", f"delete the pod, or {advice}, as {why}")
    return Verdict(False, "ResizeRefused", f"{advice}, as its resize was refused: {refusal}")


def _not_scheduled(replica: Replica, need: str) -> Verdict | None:
    return None if replica.node else Verdict(False, _PENDING, "it is not yet scheduled")


def _not_granted(replica: Replica, need: str) -> Verdict | None:
    if memory.is_requested(need, _granted(replica) or _resources(replica)):
        return None
    if not (pending := replica.condition("PodResizePending")):
        return _BEING_RAISED
    reason = "ResizeInfeasible" if pending.get("reason") == "Infeasible" else "ResizeDeferred"
    way_out = f"delete the pod, or {_advice(replica, need, 'requests')}, to move it to a node with room"
    return Verdict(False, reason, f"{way_out}: {pending.get('message', 'its own has none')}")


def _advice(replica: Replica, need: str, kind: str) -> str:
    container = _keeper_container(replica)
    if replica.has_own_keeper and container in replica.body["spec"]["containers"]:
        return f"add {need} to the memory {kind} of container {container['name']}"
    return f"set podTemplate.resources.{kind}.memory to at least {need}"


def _resources(replica: Replica) -> Object:
    return _keeper_container(replica).get("resources", {})


def _keeper_container(replica: Replica) -> Container:
    spec = replica.body["spec"]
    found = (each for each in containers_of(spec) if each.get("command", [])[:4] in _KEEPER_COMMANDS)
    return next(found, spec["containers"][0])


def _granted(replica: Replica) -> Object | None:
    """What the kubelet has set aside. One that cannot resize does not say."""
    name, statuses = _keeper_container(replica)["name"], replica.status.get("containerStatuses", ())
    return next((each.get("resources") for each in statuses if each["name"] == name), None)
