"""Which route each kind of cluster gets, and what an engine pod is given on it."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.api import Api
from tests.support.snapshots import (
    INSTALLATION,
    cache,
    conditions,
    engine,
    engine_body,
    node,
    own,
    replica,
    snapshot,
)
from weightcache_operator.api.names import SIDECAR_CONTAINER
from weightcache_operator.api.spec import Access, Naming
from weightcache_operator.api.status import Resolved
from weightcache_operator.decisions.actions import Bind, Remake
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.pods import gpus
from weightcache_operator.pods.engine import inject
from weightcache_operator.pods.gpus import BY_UUID, Handover
from weightcache_operator.pods.parts import containers_of
from weightcache_operator.pods.selectors import Fit
from weightcache_operator.pods.wiring import Wiring
from weightcache_operator.routes import guess_route, needs_sidecar, resolve_route

CDI, NRI = Handover(Naming.CDI, "nvidia"), Handover(Naming.NRI)
DRA, PLUGIN, SHARED = Access
CLASS = {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}
GKE = {"cloud.google.com/gke-nodepool": "pool"}
BOTTLEROCKET = "Bottlerocket OS 1.40.0 (aws-k8s-1.31-nvidia)"
QUOTA = {"spec": {"hard": {"requests.nvidia.com/gpu": "2"}}}
OF_CLAIMS = {"spec": {"hard": {"gpu.nvidia.com.deviceclass.resource.k8s.io/devices": "2"}}}
DEVICES = "k8s.device-plugin.nvidia.com/gpu=GPU-a,k8s.device-plugin.nvidia.com/gpu=GPU-b"


def worker(labels=None, system="Ubuntu 24.04", count="8"):
    found = node("node0", labels=labels)
    found["status"] |= {"nodeInfo": {"osImage": system}, "capacity": {"nvidia.com/gpu": count}}
    return found


def operator(**spec):
    return {"ClusterPolicy": [{"spec": spec}]}


KARPENTER = worker({"karpenter.sh/nodepool": "gpus"})
FOR_REQUESTS = CLASS | {"spec": {"extendedResourceName": "nvidia.com/gpu"}}
ONLY_DRA = {
    "DeviceClass": [CLASS],
    "ResourceSlice": [{"spec": {"driver": "gpu.nvidia.com"}}],
    "Node": [worker({"karpenter.sh/nodepool": "cpus"}, count="0")],
}
BOTH = {
    "DeviceClass": [CLASS],
    "ResourceSlice": [{"spec": {"driver": "gpu.nvidia.com", "nodeName": "node0"}}],
}
WITH_CDI = operator(cdi={"enabled": True})
WITH_NRI = operator(cdi={"enabled": True, "nriPluginEnabled": True})


def hardened(value="false", enabled=True, **spec):
    variable = {"name": "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED", "value": value}
    return operator(toolkit={"enabled": enabled, "env": [variable]}, **spec)


def route(objects, in_use=None, installation=INSTALLATION, **spec):
    return asyncio.run(
        resolve_route(Api(**objects), installation, cache(gpus=1, **spec).spec, in_use, None, "a")
    )


@pytest.mark.parametrize(
    ("objects", "as_pod", "as_sidecar", "handover"),
    [
        ({"Node": [worker()]}, PLUGIN, PLUGIN, BY_UUID),
        (operator(cdi={"enabled": False}), PLUGIN, PLUGIN, BY_UUID),
        (WITH_CDI, PLUGIN, PLUGIN, CDI),
        (
            operator(cdi={"enabled": True}, operator={"runtimeClass": "gpu"}),
            PLUGIN,
            PLUGIN,
            Handover(Naming.CDI, "gpu"),
        ),
        (WITH_NRI, PLUGIN, SHARED, NRI),
        (hardened(), SHARED, SHARED, BY_UUID),
        (hardened("0") | {"DeviceClass": [CLASS]}, DRA, DRA, BY_UUID),
        (hardened("False", cdi={"enabled": True}), SHARED, SHARED, BY_UUID),
        (hardened(cdi={"enabled": True, "nriPluginEnabled": True}), PLUGIN, SHARED, NRI),
        (hardened("true"), PLUGIN, PLUGIN, BY_UUID),
        (hardened(enabled=False), PLUGIN, PLUGIN, BY_UUID),
        ({"Node": [worker(GKE)]}, SHARED, SHARED, BY_UUID),
        ({"Node": [worker(GKE)], **WITH_CDI}, PLUGIN, PLUGIN, CDI),
        (
            {"Node": [worker(GKE | {"gke-no-default-nvidia-gpu-device-plugin": "true"})]},
            PLUGIN,
            PLUGIN,
            BY_UUID,
        ),
        ({"Node": [worker(system=BOTTLEROCKET)]}, SHARED, SHARED, BY_UUID),
        ({"Node": [worker(system="Bottlerocket (EKS Auto, Nvidia)")]}, SHARED, SHARED, BY_UUID),
        # The GPU Operator is there for its monitoring alone.
        (
            {
                "Node": [worker(system=BOTTLEROCKET)],
                **operator(cdi={"enabled": True}, devicePlugin={"enabled": False}),
            },
            SHARED,
            SHARED,
            BY_UUID,
        ),
        ({"Node": [worker(), worker(system=BOTTLEROCKET, count="0")]}, PLUGIN, PLUGIN, BY_UUID),
        ({"Node": [worker(), worker(system=BOTTLEROCKET)]}, PLUGIN, SHARED, BY_UUID),
        ({"Node": [worker(GKE, count="0")]}, SHARED, SHARED, BY_UUID),
        ({"Node": [worker(count="0"), worker(system=BOTTLEROCKET, count="0")]}, PLUGIN, SHARED, BY_UUID),
        (operator(), PLUGIN, PLUGIN, BY_UUID),
        ({**operator(), "RuntimeClass": [{"metadata": {"name": "nvidia-cdi"}}]}, PLUGIN, PLUGIN, CDI),
        ({**ONLY_DRA, "Node": [KARPENTER]}, PLUGIN, PLUGIN, BY_UUID),
        ({**ONLY_DRA, "ResourceSlice": [{"spec": {"driver": "dra.net"}}]}, PLUGIN, PLUGIN, BY_UUID),
        (ONLY_DRA, DRA, DRA, BY_UUID),
        ({**ONLY_DRA, "ResourceQuota": [QUOTA]}, SHARED, SHARED, BY_UUID),
        ({**BOTH, "Node": [worker(GKE)], **WITH_CDI}, DRA, DRA, BY_UUID),
        ({"DeviceClass": [CLASS], "Node": [worker()]}, PLUGIN, PLUGIN, BY_UUID),
        ({"DeviceClass": [CLASS], "Node": [KARPENTER]}, PLUGIN, PLUGIN, BY_UUID),
        (
            {"DeviceClass": [CLASS], "Node": [worker({"cloud.google.com/gke-nodepool": "nap-a"})]},
            SHARED,
            SHARED,
            BY_UUID,
        ),
        ({"DeviceClass": [CLASS], "ResourceQuota": [QUOTA]}, PLUGIN, PLUGIN, BY_UUID),
        ({"DeviceClass": [CLASS], "ResourceQuota": [QUOTA, OF_CLAIMS]}, DRA, DRA, BY_UUID),
        ({"DeviceClass": [FOR_REQUESTS], "ResourceQuota": [QUOTA]}, DRA, DRA, BY_UUID),
        ({"DeviceClass": [FOR_REQUESTS], "Node": [KARPENTER]}, PLUGIN, PLUGIN, BY_UUID),
    ],
)
def test_auto_follows_the_cluster(objects, as_pod, as_sidecar, handover):
    assert route(objects)[:2] == (as_pod, handover)
    assert route(objects, placement="Sidecar").access is as_sidecar
    is_due = as_sidecar is SHARED and handover != NRI and "ResourceSlice" not in objects
    assert asyncio.run(needs_sidecar(Api(**objects), INSTALLATION, "a", lambda _: Fit.OPEN)) == is_due


def test_a_choice_or_a_route_in_use_stands_and_only_its_names_follow_the_cluster():
    changed = {"DeviceClass": [CLASS], "Node": [worker(GKE)], **WITH_CDI}
    assert route(changed, "DevicePlugin")[:2] == route(changed, gpuAccess="DevicePlugin")[:2] == (PLUGIN, CDI)
    assert route({"ResourceQuota": [QUOTA]}, gpuAccess="DRA").access is DRA
    assert route(WITH_NRI, "DevicePlugin", placement="Sidecar").access is SHARED
    assert route({}, installation=replace(INSTALLATION, visible_devices=False)).access is SHARED


def test_the_webhook_reads_no_nodes_and_nothing_at_all_once_the_status_has_the_route():
    api, spec = Api(**WITH_CDI), cache(gpus=1).spec
    assert asyncio.run(guess_route(api, INSTALLATION, spec, None))[:2] == (PLUGIN, CDI)
    assert api.read == ["ClusterPolicy", "DeviceClass"]
    said = decide_status(snapshot(cache(gpus=1), handover=CDI), cache(gpus=1), None).resolved
    assert asyncio.run(guess_route(None, INSTALLATION, spec, Resolved(**said.to_json())))[:2] == (PLUGIN, CDI)


def wired(handover, **spec):
    body, owner = engine_body("a"), cache(gpus=2, engine={"name": "transformers", "image": "other"})
    body["spec"] |= spec
    body["spec"]["containers"].append({"name": "proxy", "image": "cuda"})
    own(body, "web-1")
    inject(body, owner, Wiring.of(owner.spec, PLUGIN, handover), "operator")
    return body


def variable_of(container):
    return next((each for each in container.get("env", ()) if each["name"] == gpus.VISIBLE_GPUS), {})


@pytest.mark.parametrize(
    ("handover", "runtime_class", "expected"),
    [
        (BY_UUID, None, {"weightcache.io/gpus": "GPU-a,GPU-b"}),
        (CDI, "nvidia", {"weightcache.io/gpus": DEVICES}),
        (NRI, None, {"weightcache.io/gpus": DEVICES, "nvidia.cdi.k8s.io/container.main": DEVICES}),
    ],
)
def test_the_gpus_are_named_for_the_engines_container_alone(handover, runtime_class, expected):
    body = wired(handover)
    assert gpus.naming_annotations(body, ["GPU-a", "GPU-b"]) == expected
    assert body["spec"].get("runtimeClassName") == runtime_class
    main, proxy = map(variable_of, body["spec"]["containers"])
    assert ("valueFrom" in main, proxy.get("value")) == (True, runtime_class and "void")


def test_a_pods_own_runtime_class_stays_with_what_its_other_containers_had():
    spec = wired(CDI, runtimeClassName="own")["spec"]
    assert (spec["runtimeClassName"], variable_of(spec["containers"][1])) == ("own", {})


@pytest.mark.parametrize(
    ("access", "handover", "placement"),
    [
        (PLUGIN, BY_UUID, "Pod"),
        (PLUGIN, CDI, "Pod"),
        (PLUGIN, CDI, "Sidecar"),
        (DRA, BY_UUID, "Sidecar"),
        (SHARED, BY_UUID, "Sidecar"),
    ],
)
def test_the_caches_runtime_class_gives_a_proxy_no_gpu(access, handover, placement):
    body, owner = engine_body("a"), cache(gpus=1, runtimeClassName="nvidia", placement=placement)
    body["spec"]["containers"][0] |= {"command": ["serve"], "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    body["spec"]["containers"].append({"name": "proxy", "image": "cuda"})
    inject(body, owner, Wiring.of(owner.spec, access, handover), "operator")
    hidden = {
        each["name"] for each in containers_of(body["spec"]) if variable_of(each).get("value") == "void"
    }
    assert hidden & {"proxy", "main", SIDECAR_CONTAINER} == {"proxy"}


@pytest.mark.parametrize("access", [DRA, PLUGIN])
def test_a_pods_own_claim_stays_and_its_author_is_warned(access):
    body, owner = engine_body("a"), cache(gpus=1)
    body["spec"]["containers"][0]["resources"] = {"claims": [{"name": "own"}]}
    claim = "llama-gpus-0" if access is DRA else None
    (warning,) = inject(body, owner, Wiring.of(owner.spec, access), "operator", claim)
    assert "keeps its claim own" in warning
    assert "own" in gpus.claims_of(body["spec"]["containers"][0])


def decided(owner, **known):
    seen = snapshot(owner, [replica(owner, gpus=["GPU-a"])], [engine("a", of=owner)], **known)
    (action,) = decide_engines(seen, INSTALLATION)
    return action


def test_a_pod_from_before_the_runtime_changed_is_made_again():
    assert isinstance(decided(cache(gpus=1), handover=CDI), Remake)


def test_no_engine_is_sent_to_crash_on_a_node_that_ignores_the_variable():
    nodes = {"node0": worker(system=BOTTLEROCKET)}
    verdict = decided(cache(gpus=1), nodes=nodes).verdict
    assert (verdict.reason, "node node0" in verdict.message) == ("NoGPURoute", True)
    assert isinstance(decided(cache(gpus=1, gpuAccess="DevicePlugin"), nodes=nodes), Bind)


def test_no_engine_is_sent_to_crash_once_the_toolkit_has_been_hardened():
    handover = route(hardened(), "DevicePlugin").handover
    assert decided(cache(gpus=1), handover=handover).verdict.reason == "NoGPURoute"
    assert isinstance(decided(cache(gpus=1, gpuAccess="DevicePlugin"), handover=handover), Bind)
    assert route(hardened(), "DevicePlugin", placement="Sidecar").access is SHARED


def test_an_engine_passes_over_a_replica_that_it_could_not_reach():
    owner, nodes = cache(gpus=1, replicas=2), {"node0": worker(system=BOTTLEROCKET), "node1": node("node1")}
    replicas = [replica(owner, index, gpus=[f"GPU-{index}"]) for index in (0, 1)]
    (bound,) = decide_engines(snapshot(owner, replicas, [engine("a", of=owner)], nodes=nodes), INSTALLATION)
    assert (type(bound), bound.replica.node) == (Bind, "node1")


def test_with_no_route_a_pod_waits_and_is_not_made_again_for_ever():
    found = route({"DeviceClass": [CLASS], "ResourceQuota": [QUOTA], "Node": [worker(GKE)]})
    known = {"access": found.access, "route_obstacle": found.obstacle}
    verdict = decided(cache(gpus=1), **known).verdict
    assert (verdict.reason, "this namespace's quota" in verdict.message) == ("NoGPURoute", True)
    assert conditions(snapshot(cache(gpus=1), **known))["Ready"].message == verdict.message


@pytest.mark.parametrize("placement", ["Pod", "Sidecar"])
def test_where_only_dra_has_gpus_no_placement_gets_round_the_quota_and_its_user_is_told(placement):
    found = route({**ONLY_DRA, "ResourceQuota": [QUOTA]}, placement=placement)
    owner = cache(gpus=1, placement=placement)
    seen = snapshot(owner, [], [engine("a")], access=found.access, route_obstacle=found.obstacle)
    (held,) = decide_engines(seen, INSTALLATION)
    assert "add that limit" in held.verdict.message
    assert decide_status(seen, owner, None).resolved.gpu_access is None
    assert route({"Node": [worker(GKE)]}, placement="Sidecar").obstacle is None
