"""The keeper as a native sidecar of the engine's pod."""

from tests.e2e.history import ready_engines, recording
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    GATE,
    attached_weights,
    await_cause,
    await_gate,
    await_pod,
    await_reason,
    change,
    holds,
    loads,
    name_of,
    never_unready,
    pod_spec,
    serving,
    tiny_example,
    weights_of,
    write_models,
)
from tools.sandbox.cluster import condition, until

KEEPER = "weightcache-keeper"
ENGINE = """
import os, signal, weightcache
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
cache = weightcache.attach()
print(os.getpid(), cache.tensors["weight"].tolist(), flush=True)
signal.pause()
"""
KILL_KEEPER = """
import glob, os
for path in glob.glob("/proc/[0-9]*/cmdline"):
    if b"serve" in open(path, "rb").read().split(bytes(1)):
        os.kill(int(path.split("/")[2]), 9)
"""


def test_the_weights_outlive_the_engines_container_and_the_engine_outlives_the_keeper(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, placement="Sidecar")
    pod_spec(deployment)["containers"][0]["command"] = ["python3", "-c", ENGINE]
    cluster.apply(cache)
    await_reason(cluster, "smollm", "Ready", "NoEngines")
    cluster.apply(deployment)
    (pod,) = serving(cluster)
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert all(holds(cluster.get("weightcache", "smollm"), kind) for kind in ("Scheduled", "WeightsLoaded"))
    assert (cluster.pods(DAEMONS), "sockets" in cluster.kubectl("get", "pvc")) == ([], False)
    assert pod["spec"]["shareProcessNamespace"]

    def engine_says():
        return until(lambda: cluster.kubectl("logs", name_of(pod), "-c", "engine"), "the attach").split(
            maxsplit=1
        )

    pid, _ = engine_says()
    cluster.execute(name_of(pod), "sh", "-c", f"kill -KILL {pid}")
    pod = await_pod(
        cluster,
        ENGINES,
        lambda at: holds(at, "Ready") and at["status"]["containerStatuses"][0]["restartCount"],
    )
    assert engine_says()[1].strip() == str(weights_of("a.safetensors"))

    with recording(cluster) as history:
        cluster.kubectl("exec", name_of(pod), "-c", KEEPER, "--", "python3", "-c", KILL_KEEPER)
        until(
            lambda: cluster.kubectl("logs", name_of(pod), "-c", KEEPER).count("Ready after") == 2,
            "a new keeper",
        )
        await_reason(cluster, "smollm", "Ready", "Ready")
    assert history.least(ready_engines) == 1
    assert never_unready(cluster, pod)
    assert loads(cluster, pod, KEEPER) == 1  # the engine handed the weights back


def test_a_lacking_key_or_model_closes_the_gate_and_a_new_model_rolls_by_the_workloads_strategy(
    models, workers
):
    cluster = models("baseline")
    cluster.kubectl("create", "quota", "none", "--hard=secrets=0")
    until(lambda: cluster.get("quota", "none")["status"].get("used"), "the quota to count")
    cluster.apply(*tiny_example(cluster, engines=2, placement="Sidecar"))
    until(lambda: "exceeded quota" in cluster.kubectl("get", "weightcache/smollm", "-oyaml"), "the refusal")
    assert all(pod["spec"]["schedulingGates"] for pod in until(lambda: cluster.pods(ENGINES), "the pods"))
    cluster.kubectl("delete", "quota", "none")

    held = await_gate(cluster, "ModelNotFound")
    assert condition(held, GATE)["status"] == "False"
    cause = await_cause(cluster, "smollm", "Degraded", "ModelNotFound")
    assert "pvc://models/a.safetensors" in cause

    write_models(cluster, workers, ["a.safetensors", "b.safetensors"])
    first = serving(cluster, 2)
    with recording(cluster) as history:
        # The API server refuses the successor, so no pod may go.
        change(
            cluster, "weightcache/smollm", podTemplate={"volumeMounts": [{"name": "typo", "mountPath": "/a"}]}
        )
        until(lambda: "FailedCreate" in cluster.kubectl("events"), "the refusal")
        until(
            lambda: (
                "waiting for a rollout of Deployment smollm" in cluster.kubectl("describe", "weightcache")
            ),
            "the halt",
        )
        change(cluster, "weightcache/smollm", podTemplate=None, model="pvc://models/b.safetensors")
        second = serving(cluster, 2, other_than=first)
    assert history.least(ready_engines) == 2
    assert attached_weights(cluster, second[0]) == weights_of("b.safetensors")
    cluster.wait("--for=jsonpath={.status.ready}=2/2", "weightcache/smollm")
