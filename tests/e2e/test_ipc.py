"""The ipc example on real pods, with a stand-in for the GPU and its driver."""

import json

import pytest

from tests.e2e.objects import STAND_IN_GPU, as_stored, await_reason, idle_example, name_of

NAMESPACES = "import os; print(os.readlink('/proc/self/ns/ipc'), os.readlink('/proc/self/ns/pid'))"


@pytest.fixture
def stand_in_gpu(system, workers):
    """Advertises a GPU on the last worker, unless it has one."""
    node = workers[-1]
    if "nvidia.com/gpu" in system.get("node", node)["status"]["capacity"]:
        yield node
        return

    def advertise(count):
        status = {"status": {kind: {"nvidia.com/gpu": count} for kind in ("capacity", "allocatable")}}
        system.kubectl(
            "patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps(status)
        )

    advertise("1")
    yield node
    advertise(None)


def test_daemon_and_engine_share_ipc_and_pid_namespaces(models, system, stand_in_gpu):
    cluster = models("privileged", "a.safetensors")
    engine = as_stored(cluster, STAND_IN_GPU)
    cache, deployment = idle_example(cluster, "ipc.yaml", model="pvc://models/a.safetensors", engine=engine)
    # The node has one GPU, so the pod runs only if this request is dropped.
    deployment["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    cluster.apply(cache, deployment)
    pod = name_of(cluster.ready_pod("app=smollm-ipc"))

    shared = cluster.execute(pod, "python3", "-c", NAMESPACES).split()
    assert shared == cluster.execute("smollm-ipc-daemon-0", "python3", "-c", NAMESPACES).split()
    node = cluster.get("pod", pod)["spec"]["nodeName"]
    (ordinary,) = (
        each
        for each in system.pods("app.kubernetes.io/component=node-agent")
        if each["spec"]["nodeName"] == node
    )
    assert set(shared).isdisjoint(system.execute(name_of(ordinary), "python3", "-c", NAMESPACES).split())
    assert "weightcache_daemon.builder" in cluster.execute(
        pod, "sh", "-c", "cat /proc/[0-9]*/cmdline || true"
    )

    await_reason(cluster, "smollm-ipc", "Ready", "Ready")
    (replica,) = cluster.get("weightcache", "smollm-ipc")["status"]["replicaStatuses"]
    assert (replica["transport"], replica["gpus"]) == ("ipc", ["GPU-11111111-1111-1111-1111-111111111111"])
    assert cluster.execute(pod, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES").split() == replica["gpus"]


def test_a_namespace_that_forbids_them_is_named_in_the_conditions(namespace):
    cluster = namespace("restricted")
    cluster.apply(cluster.example("ipc.yaml")[0])
    scheduled = await_reason(cluster, "smollm-ipc", "Scheduled", "CreateRefused")
    assert "hostPID=true, hostIPC=true" in scheduled["message"]
