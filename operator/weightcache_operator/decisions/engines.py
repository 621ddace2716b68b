"""Where engine pods go, when they may take traffic, and when they must leave."""

from collections import Counter
from collections.abc import Iterator

from weightcache.protocol.status import ConditionType
from weightcache_operator.api import names
from weightcache_operator.decisions.actions import Action, Bind, Delete, Evict, SetGate, Verdict
from weightcache_operator.decisions.health import replica_verdict
from weightcache_operator.decisions.snapshot import EnginePod, Replica, Snapshot
from weightcache_operator.specs.ownership import controller_uid
from weightcache_operator.specs.wiring import Wiring


def decide_engines(snapshot: Snapshot) -> Iterator[Action]:
    live = {replica.uid: replica for replica in snapshot.replicas if replica.live}
    load = Counter(engine.daemon_uid for engine in snapshot.engines if engine.live)
    for engine in snapshot.engines:
        if not engine.live:
            continue
        if engine.gated:
            action = _place(engine, snapshot, load)
        elif engine.daemon_uid in live:
            action = _gate(engine, live[engine.daemon_uid])
        elif engine.daemon_uid:
            action = Evict(
                engine, "ReplicaGone", "its daemon pod is going, and the GPU's reservation with it"
            )
        else:
            message = f"the scheduling gate {names.SCHEDULING_GATE} was removed by hand; make the pod again"
            action = _hold(engine, "NotBound", message)
        if isinstance(action, Bind):
            load[action.replica.uid] += 1
        if action:
            yield action


def _place(engine: EnginePod, snapshot: Snapshot, load: Counter[str | None]) -> Action | None:
    name = snapshot.key.name
    if snapshot.cache is None:
        return _hold(engine, "NoCache", f"there is no WeightCache {name} in this namespace; create it")
    wiring = Wiring.of(snapshot.cache.spec)
    if (guessed := engine.annotation(names.WIRING_ANNOTATION)) != wiring:
        message = f"the pod was admitted for {guessed} and WeightCache {name} needs {wiring}"
        if controller_uid(engine.body):
            return Delete(engine.body, "Rewiring", message)
        return _hold(engine, "WrongWiring", f"{message}; make the pod again")

    # An engine may start before its replica is ready, so that its imports overlap the load.
    placed = [
        replica
        for replica in snapshot.current_replicas
        if replica.node_labels and (replica.gpus or wiring is Wiring.HOST_MEMORY)
    ]
    if not placed:
        return _hold(
            engine, "NoReplica", f"no replica has started; see `kubectl describe weightcache {name}`"
        )
    selector = engine.body["spec"].get("nodeSelector", {})
    allowed = [replica for replica in placed if selector.items() <= replica.node_labels.items()]
    if not allowed:
        return _hold(
            engine, "NoMatchingReplica", f"no replica of {name} is on a node that nodeSelector allows"
        )
    return Bind(
        engine, min(allowed, key=lambda replica: (not replica.ready, load[replica.uid], replica.index))
    )


def _gate(engine: EnginePod, replica: Replica) -> Action | None:
    # An open gate stays open: mapped weights outlive a restart of the keeper.
    if engine.condition(names.READINESS_GATE).get("status") == "True":
        return None
    return _set(engine, replica_verdict(replica, ConditionType.READY))


def _hold(engine: EnginePod, reason: str, message: str) -> Action | None:
    return _set(engine, Verdict(False, reason, message))


def _set(engine: EnginePod, verdict: Verdict) -> Action | None:
    gate = engine.condition(names.READINESS_GATE)
    shown = Verdict(gate.get("status") == "True", gate.get("reason", ""), gate.get("message", ""))
    return None if shown == verdict else SetGate(engine, verdict)
