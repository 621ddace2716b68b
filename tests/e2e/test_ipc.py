"""The ipc example on real pods, with a stand-in for the GPU and its driver."""

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import as_stored, await_cause, await_reason, idle_example, name_of

NAMESPACES = "import os; print(os.readlink('/proc/self/ns/ipc'), os.readlink('/proc/self/ns/pid'))"


def test_daemon_and_engine_share_ipc_and_pid_namespaces(models, system, advertise_gpus):
    advertise_gpus("1")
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
    assert (replica["transport"], len(replica["gpus"])) == ("ipc", 1)
    assert cluster.execute(pod, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES").split() == replica["gpus"]


def test_a_namespace_that_forbids_them_is_named_in_the_conditions(namespace):
    cluster = namespace("restricted")
    cluster.apply(cluster.example("ipc.yaml")[0])
    cause = await_cause(cluster, "smollm-ipc", "Scheduled", "CreateRefused")
    assert "hostPID=true, hostIPC=true" in cause
