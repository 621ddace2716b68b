"""Inputs for the operator's pure decisions."""

from datetime import UTC, datetime

from weightcache.protocol import messages as pb
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.snapshot import CacheKey, EnginePod, Replica, Snapshot
from weightcache_operator.specs import sockets
from weightcache_operator.specs.daemon import daemon_pod
from weightcache_operator.specs.engine import inject
from weightcache_operator.specs.wiring import Wiring

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)


def cache(**spec):
    metadata = dict(name="llama", namespace="team", uid="cache-uid", generation=3, resourceVersion="1")
    spec = {"model": "hf://org/llama", "engine": {"image": "engine"}, "gpus": 0, **spec}
    return WeightCache.model_validate({"metadata": metadata, "spec": spec})


def keeper_status(stage, gpus=()):
    state = State(["model"])
    state.configure("model", pb.RunningConfig(transport="vmm", gpus=gpus))
    failure = pb.Failure(reason="InvalidModel", message="a file is truncated")
    if stage == "Failed":
        state.fail(failure)
    elif stage in ("Ready", "Stale"):
        manifest = pb.Manifest(key=pb.ShardKey(component="model"), segments=[pb.Segment(size=1 << 30)])
        done = manifest.preparation
        done.tuning.verdict.CopyFrom(pb.Condition(type="Autotuned", status=True, reason="Tuned"))
        done.tuning.tables.extend(["0" * 32] * bool(gpus))
        done.clean_up.verdict.CopyFrom(pb.Condition(type="WorkspaceReleased", status=True, reason="Exited"))
        state.add(Shard(pb.ManifestReply(manifest=manifest), (0,)))
        state.end_load(["model"], failure if stage == "Stale" else None)
    else:
        state.enter(stage)
    return status_of(state)


def replica(owner, index=0, stage="Ready", gpus=(), status=None, **metadata):
    body = daemon_pod(owner, index, "operator")
    body["metadata"] |= {"uid": f"daemon-{index}", "creationTimestamp": "2026-01-01T00:00:00Z", **metadata}
    body["spec"]["nodeName"] = f"node{index}"
    body["status"] = status or {}
    return Replica(body, stage and keeper_status(stage, gpus), {"kubernetes.io/hostname": f"node{index}"})


def engine_body(name):
    metadata = {"name": name, "uid": name, "labels": {"weightcache.io/cache": "llama"}}
    return {"metadata": metadata, "spec": {"containers": [{"name": "main"}]}}


def engine(name, bound_to=None, gate=None, wiring=Wiring.HOST_MEMORY, owned=True, **spec):
    body = engine_body(name)
    inject(body, wiring, "operator")
    body["spec"] |= spec
    if owned:
        body["metadata"]["ownerReferences"] = [{"uid": "replica-set", "controller": True}]
    if bound_to:
        body["metadata"]["annotations"]["weightcache.io/daemon-uid"] = bound_to
        del body["spec"]["schedulingGates"]
    if gate:
        body["status"] = {"conditions": [{"type": "weightcache.io/ready", **gate}]}
    return EnginePod(body)


def snapshot(owner, replicas=(), engines=()):
    storage = (sockets.claim(owner), (sockets.volume(owner, "/root"),)) if owner else ()
    return Snapshot(CacheKey("team", "llama"), NOW, owner, tuple(replicas), tuple(engines), *storage)
