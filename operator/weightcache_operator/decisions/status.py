"""A WeightCache's status."""

from collections.abc import Iterable

from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import ConditionType, format_bytes, served_bytes
from weightcache_operator.api import names
from weightcache_operator.api.records import timestamp
from weightcache_operator.api.status import (
    LISTED_ENGINES,
    Condition,
    ReplicaStatus,
    Resolved,
    StageTime,
    Status,
)
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.health import failure_of, replica_verdict
from weightcache_operator.decisions.memory import MEMORY_RESERVED, host_memory, memory_verdict
from weightcache_operator.decisions.pods import Replica
from weightcache_operator.decisions.residency import components_of, placement_of
from weightcache_operator.decisions.rollout import awaited, next_step
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.specs.packages import reported
from weightcache_operator.specs.sockets import claim_name

_REPLICA_CONDITIONS = (
    ConditionType.SCHEDULED,
    ConditionType.WEIGHTS_LOADED,
    ConditionType.AUTOTUNED,
    ConditionType.WORKSPACE_RELEASED,
    ConditionType.READY,
)


def decide_status(
    snapshot: Snapshot, cache: WeightCache, refusal: str | None, resize_refusal: str | None = None
) -> Status:
    """The refusals are why the API server would not create what the cache needs, or resize a pod."""
    # Failing replicas first, as the first unmet verdict is the one shown.
    replicas = snapshot.current_replicas
    pods = [pod for replica in replicas for pod in (*snapshot.followers(replica), replica)]
    pods.sort(key=lambda pod: (failure_of(pod) is None, pod.keeper is not None and cache.spec.nodes > 1))
    obstacle = _obstacle(snapshot, cache, refusal)
    shortfall = _shortfall(snapshot, cache, obstacle)
    verdicts = {kind: _of_all(pods, kind, shortfall) for kind in _REPLICA_CONDITIONS}
    failing = bool(obstacle) or any(map(failure_of, pods))
    partly_serving = any(replica.ready for replica in snapshot.own_replicas)
    verdicts[ConditionType.DEGRADED] = _degraded(verdicts[ConditionType.READY], failing or partly_serving)
    if cache.spec.uses_host_memory:
        verdicts[MEMORY_RESERVED] = memory_verdict(snapshot, cache, resize_refusal)

    ready = [replica.keeper for replica in replicas if replica.ready and replica.keeper]
    now = timestamp(snapshot.taken)
    return Status(
        observed_generation=cache.metadata.generation,
        resolved=_resolved(snapshot, cache),
        replicas=len(snapshot.own_replicas),
        ready_replicas=len(ready),
        replacing=next_step(snapshot, cache),
        selector=_selector(cache),
        ready=f"{len(ready)}/{wanted_replicas(snapshot, cache)}",
        size=format_bytes(served_bytes(ready[0]) * cache.spec.nodes) if ready else None,
        host_memory=host_memory(snapshot, cache),
        waiting_engines=sum(engine.live and engine.gated for engine in snapshot.engines),
        replica_statuses=[_replica_status(snapshot, replica) for replica in snapshot.own_replicas],
        conditions=[_condition(cache, kind, verdict, now) for kind, verdict in verdicts.items()],
    )


def wanted_replicas(snapshot: Snapshot, cache: WeightCache) -> int:
    return (
        sum(each.live for each in snapshot.own_replicas) if cache.spec.in_engine_pod else cache.spec.replicas
    )


def _selector(cache: WeightCache) -> str:
    if cache.spec.in_engine_pod:
        return f"{names.CACHE_LABEL}={cache.metadata.name}"
    return f"{names.ROLE_LABEL}={names.DAEMON_ROLE},{names.OWNER_LABEL}={cache.metadata.name}"


def _resolved(snapshot: Snapshot, cache: WeightCache) -> Resolved:
    configs = [each.keeper.config for each in snapshot.current_replicas if each.keeper]

    def agreed(field: str) -> str | None:
        return _only(getattr(config, field) or None for config in configs)

    pythons = [reported(each.body) for each in snapshot.current_replicas if not each.has_own_keeper]
    return Resolved(
        placement=cache.spec.placement,
        gpu_access=snapshot.access.value if snapshot.access and snapshot.wiring(cache).possible else None,
        engines_per_replica=cache.spec.slots,
        engine=agreed("engine"),
        transport="ipc" if snapshot.falls_back_to_ipc else agreed("transport"),
        revision=agreed("revision"),
        dtype=agreed("dtype"),
        python_path=_only(each.path for each in pythons),
        python_version=_only(each.version for each in pythons),
    )


def _only(said: Iterable[str | None]) -> str | None:
    values = set(said) - {None}
    return values.pop() if len(values) == 1 else None


def _obstacle(snapshot: Snapshot, cache: WeightCache, refusal: str | None) -> Verdict | None:
    """What keeps daemon pods from being made."""
    if refusal:
        return Verdict(False, "CreateRefused", refusal)
    if not snapshot.wiring(cache).possible:
        message = "this cluster has neither DRA nor a runtime that honours NVIDIA_VISIBLE_DEVICES"
        return Verdict(
            False, "NoGPURoute", f"{message}, so two pods cannot share a GPU; use placement Sidecar"
        )
    if snapshot.claim_is_stale:
        pods = (*snapshot.replicas, *snapshot.engines)
        holders = ", ".join(pod.name for pod in pods if pod.node and not pod.finished)
        message = f"the old claim {claim_name(snapshot.key.name)} must go first"
        return Verdict(
            False, "ClaimInUse", f"{message}; delete {holders} if that lasts" if holders else message
        )
    for replica in snapshot.own_replicas:
        if replica.finished and not replica.terminating:
            message = f"{replica.name}: {replica.status.get('message', 'it has stopped')}"
            return Verdict(False, replica.status.get("reason", "Finished"), message)
    return None


def _shortfall(snapshot: Snapshot, cache: WeightCache, obstacle: Verdict | None) -> Verdict | None:
    have, wanted = len(snapshot.current_replicas), wanted_replicas(snapshot, cache)
    if wanted == 0 and cache.spec.in_engine_pod:
        message = f"no pod with the label {names.CACHE_LABEL}: {cache.metadata.name} has started"
        return obstacle or Verdict(False, "NoEngines", message)
    if wanted == 0:
        return Verdict(False, "ScaledToZero", "spec.replicas is 0")
    if have >= wanted:
        return None
    message = f"{have} of {wanted} replicas run the current spec"
    if step := awaited(snapshot, cache):
        message += f"; waiting for {step}"
    elif bare := [each.name for each in snapshot.outdated_replicas if not each.will_be_made_again]:
        message += f"; {bare[0]} has no controller, so make it again yourself"
    return obstacle or Verdict(False, "Progressing", message)


def _of_all(replicas: list[Replica], kind: str, shortfall: Verdict | None) -> Verdict:
    verdicts = [replica_verdict(replica, kind) for replica in replicas]
    unmet = next((verdict for verdict in verdicts if not verdict.holds), shortfall)
    if unmet or sum(not each.node_rank for each in replicas) == 1:
        return unmet or verdicts[-1]
    return Verdict(
        True, verdicts[0].reason, f"true of all {sum(not each.node_rank for each in replicas)} replicas"
    )


def _degraded(ready: Verdict, impaired: bool) -> Verdict:
    if impaired and not ready.holds:
        return Verdict(True, ready.reason, ready.message)
    return Verdict(False, "AsExpected", "no replica is failing")


def _condition(cache: WeightCache, kind: str, verdict: Verdict, now: str) -> Condition:
    before = next((each for each in cache.status.conditions if each.type == kind), None)
    unchanged = before and (before.status == "True") == verdict.holds
    return Condition(
        type=kind,
        status="True" if verdict.holds else "False",
        reason=verdict.reason,
        message=verdict.message,
        observed_generation=cache.metadata.generation,
        last_transition_time=before.last_transition_time if before and unchanged else now,
    )


def _replica_status(snapshot: Snapshot, replica: Replica) -> ReplicaStatus:
    keeper = replica.keeper or pb.Status()
    served = [shard for shard in keeper.shards if not shard.retired]
    engines = sorted(engine.name for engine in snapshot.engines_of(replica))
    return ReplicaStatus(
        pod=replica.name,
        up_to_date=any(each is replica for each in snapshot.current_replicas),
        node=replica.node,
        followers=[each.name for each in snapshot.followers(replica)] or None,
        stage=keeper.stage or None,
        stage_times=[
            StageTime(stage=each.stage, milliseconds=round(each.seconds * 1000))
            for each in keeper.stage_times
        ]
        or None,
        engine=keeper.config.engine or None,
        transport=keeper.config.transport or None,
        revision=keeper.config.revision or None,
        digest=next((each.digest for each in served if each.key.component == DEFAULT_COMPONENT), "") or None,
        bytes=sum(shard.resident_bytes for shard in keeper.shards) or None,
        components=components_of(keeper) or None,
        placement=placement_of(keeper),
        gpus=replica.gpus or None,
        resource_claim=replica.claim,
        engine_pods=len(engines),
        engines=engines[:LISTED_ENGINES] or None,
    )
