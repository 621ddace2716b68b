"""Each way to the same GPU, with the real scheduler and kubelet, and stand-ins for devices and drivers."""

import pytest

from tests.e2e.history import fullest_replica, recording
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    await_cause,
    await_gate,
    await_reason,
    await_row,
    change,
    daemon_of,
    following,
    loads,
    name_of,
    node_of,
    pod_spec,
    program,
    rolled_out,
    serving,
    tiny_example,
    uid_of,
)
from tools.sandbox import layers
from tools.sandbox.cluster import CommandError, until
from tools.sandbox.images import OPERATOR

DRIVER = "stand-in.weightcache.io"
DEVICE_CLASS = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceClass",
    "metadata": {"name": "gpu.nvidia.com"},
    "spec": {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]},
}


@pytest.fixture(scope="module")
def dra_plugins(system):
    """They stay until the release's namespace goes, as kubelets need them to end pods too."""
    folder = "/var/lib/kubelet/plugins_registry"
    container = {
        "name": "plugin",
        "image": system.image_prefix + OPERATOR.name,
        "command": program("dra_driver.py"),
        "env": [{"name": "DRIVER", "value": DRIVER}],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "plugins", "mountPath": folder}],
    }
    labels = {"app": "stand-in-dra"}
    pod = {"containers": [container], "volumes": [{"name": "plugins", "hostPath": {"path": folder}}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    system.apply(
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "stand-in-dra"}, "spec": spec}
    )
    system.kubectl("rollout", "status", "daemonset/stand-in-dra", "--timeout=300s")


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
    print(cluster.describe_trouble())
    cluster.kubectl("delete", "deployments,weightcaches", "--all", "--cascade=foreground", "--timeout=300s")
    until(
        lambda: not cluster.pods("weightcache.io/role") and not cluster.get("resourceclaims")["items"],
        "free GPUs",
    )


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
    assert status["resolved"] == dict(
        placement="Pod",
        gpuAccess="DevicePlugin",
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


def test_where_the_cluster_allows_neither_they_share_a_container(
    system, reinstall, advertise_gpus, gpu_example
):
    advertise_gpus("1")
    system.release("gpu.visibleDevices=false")
    cluster, cache, deployment = gpu_example()
    cluster.apply(cache)
    assert "use placement Sidecar" in await_cause(cluster, "smollm", "Degraded", "NoGPURoute")
    cluster.kubectl("delete", "weightcache", "smollm")

    cache["spec"]["placement"] = "Sidecar"
    pod_spec(deployment)["containers"][0]["image"] = cache["spec"]["engine"]["image"]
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

    with pytest.raises(CommandError, match="write it out as that container's `command`"):
        cluster.kubectl(
            "run", "bare", "--image=any", "--labels=weightcache.io/cache=smollm", "--dry-run=server"
        )
