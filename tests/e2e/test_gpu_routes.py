"""Each way to the same GPU, with the real scheduler and kubelet, and stand-ins for devices and drivers."""

import copy
import hashlib
import re
import shutil
import time
import uuid

import pytest
import yaml

from tests.e2e import toolkit
from tests.e2e.history import fullest_replica, recording
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    IDLE,
    await_cause,
    await_gate,
    await_pod,
    await_reason,
    await_row,
    bare_pod,
    change,
    daemon_of,
    following,
    loads,
    name_of,
    never_unready,
    node_of,
    on_every_node,
    pod_spec,
    program,
    rolled_out,
    serving,
    stand_in_crd,
    tiny_example,
    uid_of,
)
from tests.e2e.pairs import answering_example, no_failed_request
from tools.sandbox import layers
from tools.sandbox.cluster import until
from tools.sandbox.images import OPERATOR
from weightcache_operator.api.names import ACCESS_ANNOTATION, GPUS_ANNOTATION
from weightcache_operator.pods import gpus, sidecar
from weightcache_operator.pods.parts import restricted

# The stand-in driver makes a GPU's UUID from its pod's name.
FIRST_GPU = f"GPU-{uuid.UUID(bytes=hashlib.md5(b'smollm-daemon-0').digest())}"
DRIVER = "stand-in.weightcache.io"
DEVICE_CLASS = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceClass",
    "metadata": {"name": "gpu.nvidia.com"},
    "spec": {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]},
}


@pytest.fixture(scope="module")
def dra_plugins(system):
    """They stay, as kubelets need them to end pods too."""
    folder, env = "/var/lib/kubelet/plugins_registry", [{"name": "DRIVER", "value": DRIVER}]
    on_every_node(system, "stand-in-dra", OPERATOR, program("dra_driver.py"), folder, env=env)


@pytest.fixture
def offer_dra(system, workers, dra_plugins):
    """Advertises one stand-in GPU on each worker."""
    if system.get("deviceclasses")["items"]:
        pytest.skip("this cluster has DRA devices of its own")

    def devices(node):
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": [{"name": "gpu-0"}]}
        metadata = {"name": f"stand-in-{node}", "labels": {"driver": DRIVER}}
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": metadata,
            "spec": spec,
        }

    yield lambda: system.apply(DEVICE_CLASS, *map(devices, workers))
    system.kubectl("delete", "deviceclass", name_of(DEVICE_CLASS), "--ignore-not-found")
    system.kubectl("delete", "resourceslices", "-l", f"driver={DRIVER}")


@pytest.fixture
def gpu_example(models):
    """Its engines ask for a GPU, as most do. Its pods go before the next test needs the GPUs."""
    cluster = models("restricted", "a.safetensors")

    def make(**spec):
        cache, deployment = tiny_example(cluster, gpus=1, **spec)
        pod_spec(deployment)["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}
        return cluster, cache, deployment

    yield make
    cluster.kubectl("delete", "deployments,weightcaches", "--all", "--cascade=foreground", "--timeout=300s")
    until(
        lambda: not cluster.pods("weightcache.io/role") and not cluster.get("resourceclaims")["items"],
        "free GPUs",
    )


@pytest.fixture
def as_gke(system, workers):
    system.kubectl("label", "node", *workers, "cloud.google.com/gke-nodepool=stand-in")
    yield
    system.kubectl("label", "node", *workers, "cloud.google.com/gke-nodepool-")


@pytest.fixture
def gpu_operator(system):
    """Sets `cdi` in a stand-in for the GPU Operator's ClusterPolicy, and makes its runtime class."""
    if system.kubectl("get", "crd", "clusterpolicies.nvidia.com", "--ignore-not-found"):
        pytest.skip("this cluster has a GPU Operator of its own")
    system.apply(stand_in_crd("nvidia.com", "ClusterPolicy", "clusterpolicies", "Cluster"))

    def configure(handler, **cdi):
        named = {"metadata": {"name": "nvidia"}}
        policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", **named, "spec": {"cdi": cdi}}
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **named, "handler": handler}
        until(lambda: system.apply(policy, runtime) or True, "the new kind")

    yield configure
    system.kubectl("delete", "--ignore-not-found", "crd/clusterpolicies.nvidia.com", "runtimeclass/nvidia")


def status_of(cluster):
    await_reason(cluster, "smollm", "Ready", "Ready")
    return cluster.get("weightcache", "smollm")["status"]


def visible_gpus(cluster, pod):
    return cluster.execute(name_of(pod), "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES").split()


def gpu_limits(pod):
    containers = (*pod["spec"]["initContainers"], *pod["spec"]["containers"])
    limits = {each["name"]: each["resources"].get("limits", {}).get("nvidia.com/gpu") for each in containers}
    return {name: count for name, count in limits.items() if count}


def test_with_the_device_plugin_each_engine_is_given_its_daemons_gpu(
    system, advertise_gpus, offer_dra, gpu_example
):
    advertise_gpus("1")
    cluster, cache, deployment = gpu_example(engines=3, replicas=2, runtimeClassName="weightcache-test")
    metadata = {"name": "weightcache-test"}
    system.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runc"}
    )
    cluster.apply(cache, deployment)
    engines, daemons = serving(cluster, 2), {uid_of(pod): pod for pod in cluster.pods(DAEMONS)}
    await_gate(cluster, "NoRoom")
    status = status_of(cluster)
    status["resolved"].pop("imageVolumes", None)  # it follows from the cluster, once its trial has ended
    assert status["resolved"] == dict(
        placement="Pod",
        gpuAccess="DevicePlugin",
        gpuNaming="UUID",
        enginesPerReplica=1,
        engine="safetensors",
        transport="vmm",
        model="pvc://models/a.safetensors",
        image=cache["spec"]["engine"]["image"],
        pythonPath="/opt/stand-in",
        pythonVersion=layers.PYTHON,
    )
    gpus = {each["pod"]: each["gpus"] for each in status["replicaStatuses"]}
    assert len(set(map(tuple, gpus.values()))) == 2
    for engine in engines:
        daemon = daemons[daemon_of(engine)]
        assert visible_gpus(cluster, engine) == gpus[name_of(daemon)]
        assert (gpu_limits(daemon), gpu_limits(engine)) == ({"keeper": "1"}, {})
        assert engine["spec"]["runtimeClassName"] == daemon["spec"]["runtimeClassName"] == "weightcache-test"

    offer_dra()
    cluster.kubectl("delete", "pod", name_of(engines[0]))
    serving(cluster, 2, other_than=engines[:1])
    assert status_of(cluster)["resolved"]["gpuAccess"] == "DevicePlugin"
    assert set(map(uid_of, cluster.pods(DAEMONS))) == set(daemons)
    system.kubectl("delete", "runtimeclass", "weightcache-test")


@pytest.fixture(params=["runc", pytest.param("nvidia", marks=pytest.mark.long)])
def handler(request, system):
    """With `runc` nothing resolves a GPU's name. `nvidia` is the real toolkit."""
    if request.param == "runc":
        yield request.param
        return
    is_recent = request.config.getoption("cluster") == "local-with-image-volumes"
    if not (is_recent and all(map(shutil.which, toolkit.PROGRAMS))):
        pytest.skip(f"needs --cluster=local-with-image-volumes, and {' and '.join(toolkit.PROGRAMS)}")
    with toolkit.installed(system, FIRST_GPU):
        yield request.param


def test_engines_follow_the_gpu_operators_way_of_naming_gpus_and_their_daemon_stays(
    handler, gpu_operator, advertise_gpus, gpu_example
):
    advertise_gpus("1")
    cluster, cache, deployment = gpu_example()
    containers = pod_spec(deployment)["containers"]
    as_cuda_images = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    containers.append(containers[0] | {"name": "proxy", "resources": {}, "env": as_cuda_images, "ports": []})
    device = f"k8s.device-plugin.nvidia.com/gpu={FIRST_GPU}"
    expected = {"engine": ["nvidia1"] * (handler == "nvidia"), "proxy": []}

    def devices(pod):
        listed = {at: cluster.kubectl("exec", name_of(pod), "-c", at, "--", "ls", "/dev") for at in expected}
        return {at: re.findall(r"nvidia\d", names) for at, names in listed.items()}

    gpu_operator(handler, enabled=True)
    cluster.apply(cache, deployment)
    (first,) = serving(cluster)
    assert first["spec"]["runtimeClassName"] == "nvidia"
    assert (first["metadata"]["annotations"]["weightcache.io/gpus"], devices(first)) == (device, expected)

    gpu_operator(handler, enabled=True, nriPluginEnabled=True)
    cluster.kubectl("delete", "pod", name_of(first))
    (second,) = serving(cluster, other_than=[first])
    assert ("runtimeClassName" in second["spec"], daemon_of(second)) == (False, daemon_of(first))
    annotations = {key: value for key, value in second["metadata"]["annotations"].items() if "nvidia" in key}
    assert (annotations, devices(second)) == ({"nvidia.cdi.k8s.io/container.engine": device}, expected)


def test_where_only_dra_offers_gpus_a_quota_stops_auto_and_an_autoscaler_does_not(
    system, workers, offer_dra, gpu_example, request
):
    offer_dra()
    pool = {"name": "none", "generation": 1, "resourceSliceCount": 1}
    as_nvidias = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": "stand-in-nvidia", "labels": {"driver": DRIVER}},
        "spec": {"driver": "gpu.nvidia.com", "allNodes": True, "pool": pool},
    }
    system.apply(as_nvidias)
    system.kubectl("label", "node", workers[0], "karpenter.sh/nodepool=stand-in")
    request.addfinalizer(lambda: system.kubectl("label", "node", workers[0], "karpenter.sh/nodepool-"))
    cluster, cache, deployment = gpu_example()
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=8")
    cluster.apply(cache)
    assert "only DRA offers GPUs" in await_cause(cluster, "smollm", "Degraded", "NoGPURoute")

    cluster.kubectl("delete", "quota", "gpus")
    cluster.apply(deployment)
    serving(cluster)
    assert status_of(cluster)["resolved"]["gpuAccess"] == "DRA"


def test_with_dra_each_engine_shares_its_daemons_claim_through_a_rollout(offer_dra, gpu_example):
    offer_dra()
    cluster, cache, deployment = gpu_example(engines=2, replicas=2)

    def sharers():
        claims = cluster.get("resourceclaims")["items"]
        return {frozenset(each["uid"] for each in claim["status"].get("reservedFor", ())) for claim in claims}

    with recording(cluster) as history:
        cluster.apply(deployment, cache)
        old = serving(cluster, 2)
        assert sharers() == {frozenset([uid_of(pod), daemon_of(pod)]) for pod in old}
        cluster.kubectl("rollout", "restart", "deployment/smollm")
        rolled_out(cluster)
        new = serving(cluster, 2, other_than=old)
    assert history.most(fullest_replica) == 2  # a successor beside its predecessor
    assert set(map(daemon_of, new)) == set(map(daemon_of, old))
    assert len(set(map(node_of, new))) == 2
    assert [gpu_limits(pod) for pod in new] == [{}, {}]
    assert [loads(cluster, daemon) for daemon in cluster.pods(DAEMONS)] == [1, 1]
    assert status_of(cluster)["resolved"]["gpuAccess"] == "DRA"

    change(cluster, "weightcache/smollm", replicas=1)
    until(lambda: len(cluster.get("resourceclaims")["items"]) == 1, "the idle claim to go")
    (last,) = serving(cluster)
    cluster.kubectl("delete", "pod", "-l", DAEMONS)
    (last,) = serving(cluster, other_than=[last])
    until(lambda: sharers() == {frozenset([uid_of(last), daemon_of(last)])}, "the claim to be shared again")


@pytest.mark.long
def test_with_dra_a_cache_follows_its_target_from_zero_and_back(offer_dra, gpu_example):
    offer_dra()
    cluster, cache, deployment = gpu_example(engines=2)
    following(cache, deployment)
    cache["spec"]["retainSeconds"] = 0
    cluster.apply(cache, deployment)
    old, daemons = serving(cluster, 2), set(map(uid_of, cluster.pods(DAEMONS)))
    assert set(map(daemon_of, old)) == daemons
    assert status_of(cluster)["resolved"]["gpuAccess"] == "DRA"
    cluster.kubectl("rollout", "restart", "deployment/smollm")
    rolled_out(cluster)
    assert set(map(daemon_of, serving(cluster, 2, other_than=old))) == daemons
    cluster.kubectl("scale", "deployment/smollm", "--replicas=0")
    await_row(cluster, "0/0", "0/0", "ScaledToZero")
    until(lambda: not cluster.get("resourceclaims")["items"], "the claims to go")


@pytest.mark.parametrize("before", ["no label", pytest.param("device plugin", marks=pytest.mark.long)])
def test_a_deployment_with_a_claim_of_its_own_takes_the_label_under_load(
    before, system, workers, advertise_gpus, offer_dra, gpu_example
):
    cluster, *_ = gpu_example()
    cache, deployment, *others = answering_example(cluster)
    following(cache, deployment)
    cache["spec"]["retainSeconds"] = 0
    labelled = copy.deepcopy(deployment)
    pod_spec(labelled)["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "large"}]
    pod_spec(labelled)["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    plain = copy.deepcopy(labelled)
    del plain["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"]
    if before == "device plugin":
        advertise_gpus("1")
        cluster.apply(cache, deployment, *others)
        serving(cluster)

    def dra(kind, spec):
        metadata = {"name": "large", "labels": {"driver": DRIVER}}
        return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}

    def claimed():
        states = (each.get("status", {}) for each in cluster.get("resourceclaims")["items"])
        return [
            (each["allocation"]["devices"]["results"][0]["pool"], len(each["reservedFor"]))
            for each in states
            if each.get("reservedFor")
        ]

    offer_dra()
    pool = {"name": "x-large", "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": f"gpu-{at}", "attributes": {"large": {"bool": True}}} for at in range(2)]
    system.apply(dra("ResourceSlice", dict(driver=DRIVER, nodeName=workers[-1], pool=pool, devices=devices)))
    is_large = {"cel": {"expression": f"'large' in device.attributes['{DRIVER}']"}}
    wanted = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "selectors": [is_large]}}
    cluster.apply(dra("ResourceClaimTemplate", {"spec": {"devices": {"requests": [wanted]}}}))
    if before == "no label":
        cluster.apply(cache, plain, *others)

    with no_failed_request(cluster):
        cluster.apply(labelled)
        rolled_out(cluster)
        until(lambda: claimed() == [("x-large", 2)], "a daemon and its engine alone on one large GPU")
        (first,) = serving(cluster)
        cluster.kubectl("rollout", "restart", "deployment/smollm")
        rolled_out(cluster)
        assert list(map(daemon_of, serving(cluster, other_than=[first]))) == [daemon_of(first)]
        until(lambda: status_of(cluster)["resolved"]["gpuAccess"] == "DRA", "the route in the status")
        cluster.apply(plain)
        rolled_out(cluster)
    until(lambda: len(cluster.get("resourceclaims")["items"]) == 1, "the daemon's claim to go")
    assert claimed() == [("x-large", 1)]


@pytest.mark.long
def test_a_deployment_moves_from_a_pool_with_dra_to_one_with_the_plugin_and_back(
    system, workers, advertise_gpus, offer_dra, gpu_example
):
    with_plugin, with_dra = workers
    advertise_gpus("1")
    offer_dra()
    # The choice of a route looks for NVIDIA's driver, and the stand-in gives out the devices.
    pool = {"name": "seen", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": with_dra, "pool": pool}
    metadata = {"name": "seen", "labels": {"driver": DRIVER}}
    system.apply(
        {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}
    )
    system.kubectl("delete", "resourceslice", f"stand-in-{with_plugin}")
    cluster, *_ = gpu_example()
    cache, deployment, *others = answering_example(cluster)
    following(cache, deployment)
    pod_spec(deployment)["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}

    def route_on(node):
        pod_spec(deployment)["nodeSelector"] = {"kubernetes.io/hostname": node}
        cluster.apply(deployment)
        rolled_out(cluster)
        (engine,) = serving(cluster)
        return node_of(engine), engine["metadata"]["annotations"][ACCESS_ANNOTATION]

    cluster.apply(cache, *others)
    assert route_on(with_dra) == (with_dra, "DRA")
    with no_failed_request(cluster):
        assert route_on(with_plugin) == (with_plugin, "DevicePlugin")
        assert route_on(with_dra) == (with_dra, "DRA")


def test_a_sidecar_shares_its_gpu_by_either_route(advertise_gpus, offer_dra, gpu_example):
    advertise_gpus("1")
    cluster, cache, deployment = gpu_example(placement="Sidecar")
    cluster.apply(cache, deployment)
    (first,) = serving(cluster)
    status = status_of(cluster)
    assert status["resolved"]["gpuAccess"] == "DevicePlugin"
    assert visible_gpus(cluster, first) == status["replicaStatuses"][0]["gpus"] != []
    assert gpu_limits(first) == {"weightcache-keeper": "1"}

    offer_dra()
    change(cluster, "weightcache/smollm", gpuAccess="DRA", transport="ipc")
    (second,) = serving(cluster, other_than=[first])  # so ipc needs no host namespace here
    (claim,) = cluster.get("resourceclaims")["items"]
    assert [each["uid"] for each in claim["status"]["reservedFor"]] == [uid_of(second)]
    containers = (*second["spec"]["initContainers"], *second["spec"]["containers"])
    assert [each["name"] for each in containers if each["resources"].get("claims")] == [
        "weightcache-keeper",
        "engine",
    ]
    assert gpu_limits(second) == {}


def test_an_engine_beside_a_sidecar_gets_its_gpus_though_its_pod_changes_in_quick_steps(namespace):
    cluster = namespace("restricted")
    image = cluster.image_prefix + OPERATOR.name
    engine = {"name": "engine", "image": image, "command": IDLE, "securityContext": restricted()}
    pods = [bare_pod(f"engine-{at}", {"containers": [dict(engine)]}, {}) for at in range(6)]
    for pod in pods:
        gpus.use_reserved(pod, pod["spec"]["containers"], gpus.BY_UUID)
        sidecar.await_gpus(pod["spec"], image)
    cluster.kubectl("create", "-f", "-", stdin=yaml.safe_dump_all(pods))
    cluster.wait("--for=jsonpath={.status.initContainerStatuses[0].started}=true", "pods", "--all")
    time.sleep(2)  # an idle kubelet acts on the first step at once, and holds on to the second
    for pod in pods:
        steps = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name_of(pod), "annotations": each}}
            for each in ({"step": "1"}, {"step": "2"}, {GPUS_ANNOTATION: FIRST_GPU})
        ]
        cluster.kubectl(
            "apply", "--server-side", "--validate=false", "-f", "-", stdin=yaml.safe_dump_all(steps)
        )
    cluster.wait("--for=condition=Ready", "pods", "--all")
    assert [visible_gpus(cluster, pod) for pod in pods] == [[FIRST_GPU]] * len(pods)


def test_where_the_cluster_allows_neither_they_share_a_container(
    as_gke, advertise_gpus, offer_dra, gpu_example
):
    advertise_gpus("1")
    offer_dra()
    cluster, cache, deployment = gpu_example()
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=8")
    cluster.apply(cache)
    cause = await_cause(cluster, "smollm", "Degraded", "NoGPURoute")
    assert "go round this namespace's quota" in cause
    assert "use placement Sidecar" in cause
    cluster.kubectl("delete", "weightcache", "smollm")

    following(cache, deployment)
    cache["spec"]["placement"] = "Sidecar"
    cluster.apply(cache, deployment)
    (pod,) = serving(cluster)
    assert status_of(cluster)["resolved"]["gpuAccess"] == "SameContainer"
    assert gpu_limits(pod) == {"engine": "1"}

    def engine_pids():
        return cluster.execute(
            name_of(pod), "sh", "-c", "grep -la 'signal[.]pause' /proc/[0-9]*/cmdline; true"
        ).split()

    (pid,) = {path.split("/")[2] for path in engine_pids()} - {"1"}
    cluster.execute(name_of(pod), "sh", "-c", f"kill -KILL {pid}")
    until(lambda: {path.split("/")[2] for path in engine_pids()} - {"1", pid}, "the engine's next life")
    assert cluster.pods(ENGINES)[0]["status"]["containerStatuses"][0]["restartCount"] == 0
    assert loads(cluster, pod, "engine") == 1

    container = pod_spec(deployment)["containers"][0]
    del container["command"]
    cluster.apply(deployment)
    until(lambda: "write it out as that container's `command`" in cluster.kubectl("events"), "the refusal")

    # The image has no vLLM, so this shows only where its keeper would run.
    container["command"] = ["vllm", "serve", "/models"]
    deployment["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"] = "auto"
    cluster.apply(deployment)
    auto = await_pod(cluster, "weightcache.io/cache=auto", node_of)
    assert "supervise" in auto["spec"]["containers"][0]["command"]
    assert (gpu_limits(auto), cluster.pods(DAEMONS)) == ({"engine": "1"}, [])
    assert never_unready(cluster, pod)
