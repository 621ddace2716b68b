"""The status that follows from a keeper's state."""

import json
from collections.abc import Callable, Iterable, Sequence

from weightcache.engines.registry import SERVERS
from weightcache.memory.devices.host import HOST_ID
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache.protocol.manifest import resident_bytes
from weightcache.protocol.status import (
    SEE_READY,
    ConditionType,
    Stage,
    Tier,
    Untuned,
    format_bytes,
    shard_name,
)
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.software import VERSION

RELEASED = pb.Failure(
    reason=Stage.RELEASED,
    message="an engine has copied the weights and released them; `weightcache reload` loads them again",
)
LOADED = pb.Condition(
    type=ConditionType.WEIGHTS_LOADED, status=True, reason="Loaded", message="the weights are resident"
)
_READY = pb.Condition(type=ConditionType.READY, status=True, reason="Ready", message="engines can attach")
CONDITION_TYPES = (
    ConditionType.WEIGHTS_LOADED,
    ConditionType.AUTOTUNED,
    ConditionType.WORKSPACE_RELEASED,
    ConditionType.READY,
)


def status_of(state: State) -> pb.Status:
    order = list(state.configs)
    shards = sorted(state.shards.values(), key=lambda each: (order.index(each.key.component), each.key.rank))
    return pb.Status(
        version=VERSION,
        ready=state.ready,
        stage=state.stage,
        config=_config(state),
        conditions=_conditions(state),
        stage_times=state.stage_times,
        progress=state.progress,
        shards=[_shard_status(state, shard) for shard in shards],
        leases=len(state.tickets),
        has_lender=any(each.can_lend for each in state.tenants.values()),
        placement=state.placement,
        host_bytes=sum(state.host_bytes.values()),
        tallies=[
            pb.Tally(result=result, reason=reason, count=count)
            for (result, reason), count in state.tallies.items()
        ],
    )


def _config(state: State) -> pb.RunningConfig | None:
    configs = list(state.configs.values())
    if not all(config.transport for config in configs):
        return None
    first = pb.RunningConfig()
    first.CopyFrom(configs[0])
    first.gpus[:] = dict.fromkeys(gpu for config in configs for gpu in config.gpus)
    if first.engine in SERVERS and (shards := state.current(next(iter(state.configs)))):
        first.dtype = Traits.of(shards[0].manifest.fingerprint).dtype or ""
    return first


def _shard_status(state: State, shard: Shard) -> pb.ShardStatus:
    manifest = shard.manifest
    return pb.ShardStatus(
        key=manifest.key,
        resident_bytes=resident_bytes(manifest),
        tensors=len(manifest.tensors),
        segments=len(manifest.segments),
        model=next(iter(manifest.fingerprint.source.names), ""),
        digest=json.loads(manifest.fingerprint.traits.get("digest", '""')),
        device=manifest.device,
        leases=state.leases_on(shard.key),
        retired=shard.key in state.retired,
        tuning=manifest.preparation.tuning,
        clean_up=manifest.preparation.clean_up,
        tier=Tier.HOST if manifest.device == HOST_ID else Tier.GPU,
        parked=bool(shard.parked_in),
    )


def _conditions(state: State) -> list[pb.Condition]:
    unsettled = pb.Failure(reason=state.stage, message=f"the keeper is in stage {state.stage}")
    if state.stage == Stage.DOWNLOADING and state.progress and (total := state.progress.total_bytes):
        # In tenths, as the operator writes each new message to the API server.
        unsettled.message += (
            f", at {10 * (10 * state.progress.done_bytes // total)}% of {format_bytes(total)}"
        )
    settled: Iterable[pb.Condition] = state.reached.values()
    if failure := state.failure or next(iter(state.problems.values()), RELEASED if state.released else None):
        unsettled, settled = failure, ()
    elif not state.loading:
        shards = state.all_current()
        released = _of_all(shards, lambda done: done.clean_up.verdict)
        settled = [LOADED, autotuned(shards), released, *[_READY] * state.ready]
    by_type = {each.type: each for each in settled}
    said = dict.fromkeys(CONDITION_TYPES, SEE_READY if failure else unsettled.message)
    said[ConditionType.READY] = unsettled.message
    return [
        by_type.get(kind, pb.Condition(type=kind, reason=unsettled.reason, message=said[kind]))
        for kind in CONDITION_TYPES
    ]


def autotuned(shards: Sequence[Shard]) -> pb.Condition:
    """The host tier is never tuned, so it speaks only where there is nothing else."""
    tunable = [shard for shard in shards if not shard.manifest.runs_on]
    return _of_all(tunable or shards, lambda done: done.tuning.verdict)


def _of_all(shards: Sequence[Shard], pick: Callable[[pb.Preparation], pb.Condition]) -> pb.Condition:
    """The worst shard's verdict, with what each of the shards that are as bad has to say."""
    verdicts = {shard_name(shard.manifest.key): pick(shard.manifest.preparation) for shard in shards}
    worst = min(verdicts.values(), key=lambda each: (each.status, each.reason not in Untuned.FAILURES))
    if all(each == worst for each in verdicts.values()):
        return worst
    said = [f"{name}: {each.message}" for name, each in verdicts.items() if each.status == worst.status]
    return pb.Condition(
        type=worst.type, status=worst.status, reason=worst.reason, message="; ".join(said[:4])
    )
