"""Replicas that span nodes. The first daemon pod, the leader, stands for the replica everywhere else."""

from collections.abc import Iterator

from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Action, Create, Delete, Ensure, after
from weightcache_operator.decisions.binding import bind, remake
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.gates import hold
from weightcache_operator.decisions.memory import host_memory
from weightcache_operator.decisions.seeding import seed_peers
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.pods.daemon import Following, daemon_pod
from weightcache_operator.pods.policies import daemon_policy
from weightcache_operator.pods.seeding import keyed_for


def end_together(snapshot: Snapshot) -> Iterator[Action]:
    led = set()
    for leader in snapshot.live_replicas:
        followers = snapshot.followers(leader)
        led |= {each.uid for each in followers}
        if lost := next((each for each in followers if not each.live), None):
            left = 0 if lost.terminating else lost.seconds_until_replaced(snapshot.taken)
            yield after(left, Delete(leader.body, "GroupBroken", f"{lost.name} has ended"))
    for each in snapshot.replicas:
        if each.node_rank and each.uid not in led and not each.terminating:
            yield Delete(each.body, "GroupBroken", "its leader has gone")


def lacks_nodes(snapshot: Snapshot, spec: Spec, leader: Replica) -> bool:
    return sum(bool(each.node) for each in snapshot.pods_of(leader)) < spec.nodes


def make_followers(
    snapshot: Snapshot, cache: WeightCache, leader: Replica, asked: Asked | None, installation: Installation
) -> Iterator[Action]:
    """They are told the leader's address, so they come once it has one."""
    spec = cache.completed_by(asked).spec
    taken = {each.node_rank for each in snapshot.replicas if each.index == leader.index}
    vacant = [rank for rank in range(1, spec.nodes) if rank not in taken]
    if not (vacant and leader.status.get("podIP")):
        return
    if not keyed_for(leader.body):
        yield Delete(leader.body, "GroupBroken", "it lacks a follower, and is too old for a new one")
        return
    if installation.network_policies:
        yield Ensure(daemon_policy(leader.body))
    wiring, image, now = snapshot.wiring(spec), installation.operator_image, snapshot.taken
    host_bytes = known.bytes if (known := host_memory(snapshot, cache)) else 0
    for rank in vacant:
        peers, place = seed_peers(snapshot, rank), Following(rank, leader.body)
        yield Create(daemon_pod(cache, leader.index, wiring, image, now, peers, place, host_bytes, asked))


def place_worker(snapshot: Snapshot, spec: Spec, worker: EnginePod) -> Iterator[Action]:
    """Beside the follower of its rank, in the replica that its own leader has been bound to."""
    if worker.node_rank >= spec.nodes:
        message = f"it is worker {worker.node_rank}, and a replica has only {spec.nodes} nodes"
        return (yield from hold(worker, "NoMatchingReplica", message))
    daemon = _daemon_for(snapshot, worker)
    if daemon is None:
        message = (
            f"it waits for its leader to be bound, and for that replica's node {worker.node_rank} to start"
        )
        yield from hold(worker, "NoReplica", message)
    elif why := objection(worker.body, snapshot.nodes[str(daemon.node)]):
        yield from hold(worker, "NoMatchingReplica", f"{why} rules out node {daemon.node} of {daemon.name}")
    elif len(snapshot.occupants(daemon)) >= (spec.slots or 1):
        yield from hold(worker, "SlotFreeing", f"it goes to {daemon.name} once an engine there has ended")
    elif worker.gpu_claim != daemon.gpu_claim:
        message = f"it was admitted with the claim {worker.gpu_claim}"
        yield from remake(worker, snapshot, f"{message}, and its leader's replica has {daemon.gpu_claim}")
    else:
        yield bind(worker, daemon, snapshot)


def _daemon_for(snapshot: Snapshot, worker: EnginePod) -> Replica | None:
    key = worker.label(names.GROUP_KEY_LABEL)
    for replica in snapshot.live_replicas:
        if any(each.label(names.GROUP_KEY_LABEL) == key for each in snapshot.engines_of(replica)):
            for each in snapshot.followers(replica):
                if each.node_rank == worker.node_rank and each.live and snapshot.has_started(each):
                    return each
    return None
