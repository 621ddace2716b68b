"""The status that follows from a keeper's state."""

import json

from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import resident_bytes
from weightcache.protocol.status import ConditionType, Stage
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State

RELEASED = pb.Failure(
    reason=Stage.RELEASED,
    message="an engine has copied the weights and released them; `weightcache reload` loads them again",
)


def status_of(state: State) -> pb.Status:
    order = list(state.configs)
    shards = sorted(state.shards.values(), key=lambda each: (order.index(each.key.component), each.key.rank))
    return pb.Status(
        ready=state.ready,
        stage=state.stage,
        config=_config(state),
        conditions=_conditions(state),
        stage_times=state.stage_times,
        progress=state.progress,
        shards=[_shard_status(state, shard) for shard in shards],
        leases=len(state.tickets),
    )


def _config(state: State) -> pb.RunningConfig | None:
    configs = list(state.configs.values())
    if not all(config.transport for config in configs):
        return None
    first = pb.RunningConfig()
    first.CopyFrom(configs[0])
    first.gpus[:] = dict.fromkeys(gpu for config in configs for gpu in config.gpus)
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
    )


def _conditions(state: State) -> list[pb.Condition]:
    pending = False, state.stage, f"the keeper is in stage {state.stage}"
    loaded = released = ready = pending
    if failure := state.failure or next(iter(state.problems.values()), RELEASED if state.released else None):
        loaded = released = ready = False, failure.reason, failure.message
    elif not state.loading:
        loaded = True, "Loaded", "the weights are resident"
        if any(shard.exporter for shard in state.shards.values()):
            released = True, "ExporterIdle", "the builder ran no kernel, and stays with its CUDA context"
        else:
            released = True, "BuilderExited", "the builder has exited, which freed all but the weights"
        if state.ready:
            ready = True, "Ready", "engines can attach"
    states = {
        ConditionType.WEIGHTS_LOADED: loaded,
        ConditionType.AUTOTUNED: (False, "NotSupported", "this version does not tune kernels"),
        ConditionType.WORKSPACE_RELEASED: released,
        ConditionType.READY: ready,
    }
    return [
        pb.Condition(type=kind, status=status, reason=reason, message=message)
        for kind, (status, reason, message) in states.items()
    ]
