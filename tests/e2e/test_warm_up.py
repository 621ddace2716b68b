"""The stages before `Ready` on real pods, with a stand-in for FlashInfer."""

import json

from tests.e2e.images import STAND_IN_TUNER
from tests.e2e.objects import (
    ENGINES,
    GATE,
    as_stored,
    await_pod,
    await_reason,
    holds,
    idle_example,
    name_of,
)
from tools.sandbox.cluster import condition, until
from weightcache_operator.pods.keeper import status_address

CACHES = "/run/weightcache-caches"
COMPILERS = (
    "import os, weightcache; weightcache.attach(); os.makedirs(os.environ['TRITON_CACHE_DIR']); print('made')"
)


def example(cluster, **spec):
    engine = as_stored(cluster, STAND_IN_TUNER)
    cache, deployment = idle_example(cluster, model="pvc://models/matrix.safetensors", engine=engine, **spec)
    return cache, deployment, cluster.example("smollm.yaml")[2]


def endpoints(cluster):
    """Whether each pod gets the Service's traffic."""
    slices = cluster.get("endpointslices", "-l", "kubernetes.io/service-name=smollm")["items"]
    found = (each for piece in slices for each in piece["endpoints"] or ())
    return {each["targetRef"]["name"]: each["conditions"]["ready"] for each in found}


def held_out(cluster, reason):
    """The engine pod, once it runs and its gate gives this reason."""
    pod = await_pod(
        cluster,
        ENGINES,
        lambda at: holds(at, "ContainersReady") and condition(at, GATE).get("reason") == reason,
    )
    assert until(lambda: endpoints(cluster), "an endpoint") == {name_of(pod): False}
    return name_of(pod)


def test_a_slow_warm_up_holds_traffic_back_and_a_second_replica_is_seeded(models):
    cluster = models("baseline", "matrix.safetensors")
    cluster.apply(
        *example(cluster, autotune="Required", warmup={"function": "warm_ups:wait", "maxTokens": 2})
    )
    engine = held_out(cluster, "Warming")
    await_reason(cluster, "smollm", "Ready", "Warming")
    assert holds(cluster.get("weightcache", "smollm"), "WeightsLoaded")

    def ask(path):
        url = f"/api/v1/namespaces/{cluster.namespace}/pods/smollm-daemon-0:7481/proxy/{path}"
        return cluster.kubectl("get", "--raw", url)

    assert 'weightcache_stage{stage="Warming"} 1.0' in ask("metrics")
    assert endpoints(cluster) == {engine: False}
    cluster.execute(engine, "touch", f"{CACHES}/go")
    until(lambda: endpoints(cluster) == {engine: True}, "the endpoint to be ready")
    assert json.loads(ask("health"))["ready"]
    assert cluster.execute(engine, "python3", "-c", COMPILERS) == "made\n"  # as another uid than the daemon's
    await_reason(cluster, "smollm", "Autotuned", "Tuned")
    until(lambda: "  Ready  " in cluster.kubectl("events", "--for=weightcache/smollm"), "the last Event")
    told = cluster.kubectl("events", "--for=weightcache/smollm")
    for words in (
        "WeightsLoaded",
        "Tuning took",
        "Warming took",
        "2 FlashInfer entries",
        "WorkspaceReleased",
    ):
        assert words in told

    cluster.kubectl("patch", "weightcache", "smollm", "--type=merge", "-p", '{"spec": {"replicas": 2}}')
    log = until(
        lambda: "warm-up" in (text := cluster.kubectl("logs", "smollm-daemon-1")) and text, "its tuning"
    )
    first, second = (cluster.get("pod", f"smollm-daemon-{index}") for index in (0, 1))
    assert first["spec"]["nodeName"] != second["spec"]["nodeName"]
    assert f"Seeded a tuning table from {status_address(first['status']['podIP'])}" in log
    cluster.execute("smollm-daemon-1", "touch", f"{CACHES}/go")
    cluster.wait("--for=jsonpath={.status.ready}=2/2", "weightcache/smollm")
    status = cluster.execute("smollm-daemon-1", "python3", "-m", "weightcache_daemon", "status", "--json")
    assert json.loads(status)["shards"][0]["tuning"] == {"entries": 2, "profiled": 0, "token_counts": [1, 2]}


def test_a_failing_warm_up_keeps_the_engine_out_and_says_why(models):
    cluster = models("baseline", "matrix.safetensors")
    # False is what kubectl makes of an unquoted Off.
    cluster.apply(*example(cluster, autotune=False, warmup={"function": "warm_ups:fail"}))
    engine = held_out(cluster, "WarmUpFailed")
    await_reason(cluster, "smollm", "Degraded", "WarmUpFailed")
    for what in ("weightcache/smollm", f"pod/{engine}"):
        until(
            lambda at=what: "ValueError: the output is not a number" in cluster.kubectl("describe", at), what
        )
    assert endpoints(cluster) == {engine: False}
    assert "--autotune=off" in cluster.get("pod", "smollm-daemon-0")["spec"]["containers"][0]["args"]
