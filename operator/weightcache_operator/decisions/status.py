"""A WeightCache's status."""

from collections.abc import Iterable

from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import ConditionType, format_bytes, restarts_in, served_bytes
from weightcache_operator.api import names
from weightcache_operator.api.spec import Access
from weightcache_operator.api.status import (
    LISTED_ENGINES,
    ComponentStatus,
    Condition,
    Placement,
    ReplicaStatus,
    Resolved,
    StageTime,
    Status,
)
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.conditions import decide_conditions
from weightcache_operator.decisions.failures import failing_engines
from weightcache_operator.decisions.image_volumes import image_volumes_work
from weightcache_operator.decisions.matching import proven_templates
from weightcache_operator.decisions.memory import host_memory
from weightcache_operator.decisions.routes import no_route
from weightcache_operator.decisions.scaling import Scaling
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods.packages import reported
from weightcache_operator.pods.workloads import auto_name


def decide_status(
    snapshot: Snapshot, cache: WeightCache, refusal: str | None, resize_refusal: str | None = None
) -> Status:
    """The refusals are why the API server would not create what the cache needs, or resize a pod."""
    scaling, failures = Scaling(snapshot, cache), failing_engines(snapshot)
    ready = [replica for replica in snapshot.current_replicas if replica.ready]
    engines = [each.holds("Ready") for each in snapshot.engines if each.live]
    conditions = decide_conditions(snapshot, cache, scaling.wanted, failures, refusal, resize_refusal)
    sizes = (served_bytes(each.keeper) * len(snapshot.pods_of(each)) for each in ready if each.keeper)
    return Status(
        observed_generation=cache.metadata.generation,
        resolved=_resolved(snapshot, cache),
        replicas=len(snapshot.own_replicas),
        ready_replicas=len(ready),
        wanted_replicas=scaling.wanted,
        selector=_selector(cache),
        ready=f"{len(ready)}/{scaling.wanted}",
        ready_engines=sum(engines),
        engines=f"{sum(engines)}/{len(engines)}",
        reason=_reason(conditions, all(engines)),
        failing_engines=failures or None,
        size=next(map(format_bytes, sizes), None),
        host_memory=host_memory(snapshot, cache),
        waiting_engines=sum(engine.waiting for engine in snapshot.engines),
        replica_statuses=[_replica_status(snapshot, each, scaling) for each in snapshot.own_replicas],
        conditions=conditions,
    )


def _reason(conditions: list[Condition], are_engines_ready: bool) -> str:
    found = {each.type: each for each in conditions}
    troubles = {
        ConditionType.DEGRADED: "True",
        ConditionType.READY: "False",
        ConditionType.UP_TO_DATE: "False",
    }
    reasons = (found[kind].reason for kind, status in troubles.items() if found[kind].status == status)
    return next(reasons, ConditionType.READY if are_engines_ready else "EngineStarting")


def _selector(cache: WeightCache) -> str:
    if cache.spec.in_engine_pod:
        is_auto = (target := cache.spec.target_ref) and auto_name(target) == cache.metadata.name
        return f"{names.OWNER_LABEL if is_auto else names.CACHE_LABEL}={cache.metadata.name}"
    return f"{names.ROLE_LABEL}={names.DAEMON_ROLE},{names.OWNER_LABEL}={cache.metadata.name}"


def _resolved(snapshot: Snapshot, cache: WeightCache) -> Resolved:
    configs = [each.keeper.config for each in snapshot.current_replicas if each.keeper]

    def agreed(field: str) -> str | None:
        return _only(getattr(config, field) or None for config in configs)

    pythons = [reported(each.body) for each in snapshot.current_replicas if not each.has_own_keeper]
    newest_first = sorted(snapshot.engines, key=lambda each: each.created, reverse=True)
    models = (each.asked.model for each in newest_first if each.live and each.asked)
    before = cache.status.resolved
    access = None if no_route(snapshot, cache.spec) else snapshot.access
    return Resolved(
        placement=cache.spec.placement,
        model=cache.spec.model or next(models, None) or (before.model if before else None),
        image=_only(each.image for each in snapshot.current_replicas),
        gpu_access=access.value if access else None,
        gpu_naming=snapshot.handover.naming.value if access is Access.DEVICE_PLUGIN else None,
        gpu_runtime_class=snapshot.handover.runtime_class,
        engines_per_replica=cache.spec.slots,
        engine=agreed("engine"),
        transport=agreed("transport"),
        revision=agreed("revision"),
        dtype=agreed("dtype"),
        python_path=_only(each.path for each in pythons),
        python_version=_only(each.version for each in pythons),
        image_volumes=image_volumes_work(snapshot),
    )


def _only(said: Iterable[str | None]) -> str | None:
    values = set(said) - {None}
    return values.pop() if len(values) == 1 else None


def _replica_status(snapshot: Snapshot, replica: Replica, scaling: Scaling) -> ReplicaStatus:
    keeper = replica.keeper or pb.Status()
    served = [shard for shard in keeper.shards if not shard.retired]
    engines = sorted(engine.name for engine in snapshot.engines_of(replica))
    before, awaited = snapshot.last_said(replica), scaling.binder.awaited
    # The webhook must still see this once the pod has gone, and until its replacement is here.
    was_awaited = before.awaited and set(engines) <= set(before.engines or ())
    return ReplicaStatus(
        pod=replica.name,
        up_to_date=snapshot.is_current(replica),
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
        components=_components(keeper) or None,
        placement=_placement(keeper),
        gpus=replica.gpus or None,
        resource_claim=replica.gpu_claim,
        engine_pods=len(engines),
        engines=engines[:LISTED_ENGINES] or None,
        # Or they would be told again when a silent keeper answers.
        engine_restarts=restarts_in(keeper) or None if replica.keeper else before.engine_restarts,
        idle_since=scaling.idle_since(replica),
        templates=proven_templates(snapshot, replica) or None,
        awaited=(replica.uid in awaited if awaited else was_awaited) or None,
    )


def _components(keeper: pb.Status) -> list[ComponentStatus]:
    shards: dict[str, list[pb.ShardStatus]] = {}
    for shard in keeper.shards:
        if not shard.retired:
            shards.setdefault(shard.key.component, []).append(shard)
    return [
        ComponentStatus(name=name, tier=ranks[0].tier or None, parked=any(each.parked for each in ranks))
        for name, ranks in shards.items()
    ]


def _placement(keeper: pb.Status) -> Placement | None:
    if not keeper.HasField("placement"):
        return None
    said = keeper.placement
    return Placement(
        reason=said.reason,
        message=said.message,
        capacity_bytes=said.capacity_bytes or None,
        reserve_bytes=said.reserve_bytes or None,
        estimated_bytes=said.estimated_bytes or None,
        measured_bytes=said.measured_bytes or None,
    )
