"""Inputs for the operator's pure decisions."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage
from weightcache_daemon.cli.components import settings_from
from weightcache_daemon.cli.main import build_parser
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.controller.keepers import updated_report
from weightcache_operator.decisions.actions import Bind, Create, Delete, Evict, Remake, Restart, Write
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.snapshot import CacheKey, Snapshot
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import EnginePod, KeeperReport, Replica
from weightcache_operator.installation import Installation
from weightcache_operator.pods import sockets
from weightcache_operator.pods.daemon import daemon_pod
from weightcache_operator.pods.engine import inject
from weightcache_operator.pods.wiring import Wiring

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
EARLIER = "2026-01-01T00:00:00Z"
GOING = {"deletionTimestamp": "2026-01-01T12:10:00Z"}
OPEN = {"status": "True"}
SERVING = ("weightcache.io/ready", "Ready")
INSTALLATION = Installation("operator", "/root")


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
        state.stage = Stage(stage)
    return status_of(state)


def wiring_of(owner, access=None):
    return Wiring.of(owner.spec, access or (Access.DEVICE_PLUGIN if owner.spec.gpus else None))


def wire(body, owner, access=None, **options):
    """Admit an engine pod, and return its warnings."""
    return inject(body, owner, wiring_of(owner, access), "operator", **options)


def parsed(keeper):
    """The arguments of a daemon pod's container, as its own parser reads them."""
    return build_parser().parse_args([keeper["command"][-1], *keeper["args"]])


def settings_of(keeper):
    arguments = parsed(keeper)
    return settings_from(arguments, arguments.nodes)


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def daemon_spec(owner):
    return daemon_pod(owner, 0, wiring_of(owner), "operator", NOW)["spec"]


def replica(owner, index=0, stage="Ready", gpus=(), status=None, access=None, asked=None, **metadata):
    wiring = wiring_of(owner.completed_by(asked), access)
    body = daemon_pod(owner, index, wiring, "operator", NOW, asked=asked)
    body["metadata"] |= {"uid": f"daemon-{index}", "creationTimestamp": EARLIER, **metadata}
    body["spec"]["nodeName"] = f"node{index}"
    body["status"] = status or ({"podIP": f"10.0.0.{index}"} if gpus else {})
    return Replica(
        body, updated_report(KeeperReport(), keeper_status(stage, gpus)) if stage else KeeperReport()
    )


def engine_body(name):
    metadata = {"name": name, "namespace": "team", "uid": name, "creationTimestamp": EARLIER}
    metadata["labels"] = {"weightcache.io/cache": "llama"}
    return {"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "other"}]}}


def own(body, replica_set):
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "uid": replica_set}
    body["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
    body["metadata"]["labels"]["pod-template-hash"] = replica_set.rpartition("-")[2]


def bind(body, daemon_uid, holds=()):
    """As the controller does. `holds` are the conditions that are true since."""
    body["metadata"]["annotations"]["weightcache.io/daemon-uid"] = daemon_uid
    del body["spec"]["schedulingGates"]
    body["status"] = {"conditions": [{"type": kind, **OPEN} for kind in holds]}


def engine(name, bound_to=None, gate=None, of=None, owner="web-1", claim=None, going=False, **spec):
    """`of` is the cache that it was admitted for, and `owner` its ReplicaSet. An open gate makes it ready."""
    body, of = engine_body(name), of or cache()
    wire(body, of, claim and Access.DRA, claim=claim)
    body["spec"] |= spec
    if owner:
        own(body, owner)
    if going:
        body["metadata"] |= GOING
    if bound_to:
        bind(body, bound_to)
    if gate:
        body["status"] = {"conditions": [{"type": kind, **gate} for kind in SERVING]}
    return EnginePod(body)


def node(name, ready="True", labels=None, **spec):
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }


def snapshot(owner, replicas=(), engines=(), **more):
    storage = (sockets.claim(owner), (sockets.volume(owner, "/root"),)) if owner else ()
    known = {
        "access": owner and wiring_of(owner).access,
        "nodes": {at.node: node(at.node) for at in replicas if at.node},
    }
    return Snapshot(
        CacheKey("team", "llama"), NOW, owner, tuple(replicas), tuple(engines), *storage, **known | more
    )


def extra(daemon):
    """As the controller marks one that it makes beyond the spec's number."""
    daemon.body["metadata"]["annotations"]["weightcache.io/extra"] = "true"
    return daemon


def unplaced(daemon, message="0/2 nodes are available: 2 Insufficient nvidia.com/gpu."):
    body = daemon.body
    del body["spec"]["nodeName"]
    scheduling = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return Replica(body | {"status": {"conditions": [scheduling]}})


def later(seen, seconds=0, **changes):
    """The next reconcile's, which has this one's status."""
    owner = seen.cache.model_copy(update={"status": decide_status(seen, seen.cache, None)})
    nodes = {at.node: node(at.node) for at in changes.get("replicas", ()) if at.node} | seen.nodes
    return replace(seen, cache=owner, taken=seen.taken + timedelta(seconds=seconds), nodes=nodes, **changes)


def of_kind(kind, seen):
    actions = (*decide_replicas(seen, INSTALLATION), *decide_engines(seen, INSTALLATION))
    return [each for each in actions if isinstance(each, kind)]


def steps(seen):
    """Each pod that is made, bound or ended and each workload that is restarted, with its name."""
    found = []
    for action in of_kind(Write, seen):
        match action:
            case Create(body) | Delete(body):
                found.append((type(action), body["metadata"]["name"]))
            case Bind(pod, daemon):
                found.append((Bind, pod.name, daemon.index))
            case Evict(named) | Remake(named) | Restart(named):
                found.append((type(action), named.name))
    return found


def conditions(seen):
    return {each.type: each for each in decide_status(seen, seen.cache, None).conditions}
