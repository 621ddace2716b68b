"""Gates, failures and changes, with tiny models and idle engines."""

import json

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    GATE,
    as_stored,
    attached_weights,
    await_pod,
    await_reason,
    holds,
    idle_example,
    name_of,
    node_of,
    tiny_example,
    weights_of,
    write_models,
)
from tools.sandbox.cluster import condition, until


def test_a_missing_model_keeps_the_gate_closed_until_it_appears(models):
    cluster = models("baseline")
    cluster.apply(*tiny_example(cluster))
    ready = await_reason(cluster, "smollm", "Ready", "ModelNotFound")
    assert ready["status"] == "False"
    assert "pvc://models/a.safetensors" in ready["message"]
    assert holds(cluster.get("weightcache", "smollm"), "Degraded")

    def is_up_and_told(pod):
        return holds(pod, "ContainersReady") and condition(pod, GATE).get("reason") == "ModelNotFound"

    engine = await_pod(cluster, ENGINES, is_up_and_told)
    assert not holds(engine, GATE)
    assert not holds(engine, "Ready")

    write_models(cluster, [node_of(engine)], ["a.safetensors"])
    assert name_of(cluster.ready_pod(ENGINES)) == name_of(engine)
    await_reason(cluster, "smollm", "Ready", "Ready")


def test_a_broken_model_gives_its_reason(namespace):
    cluster = namespace("restricted")
    cache, _ = idle_example(cluster, model="/usr/local/bin/python3", engine=as_stored(cluster, STAND_IN_GPU))
    cluster.apply(cache)
    ready = await_reason(cluster, "smollm", "Ready", "InvalidModel")
    assert ready["status"] == "False"
    assert "/usr/local/bin/python3 is not a safetensors file" in ready["message"]


def test_engines_made_before_their_cache_wait_and_then_spread_over_its_replicas(models, system):
    cluster = models("baseline", "a.safetensors")
    cache, deployment = tiny_example(cluster, replicas=2)
    cluster.apply(deployment)
    early = await_pod(cluster, ENGINES, lambda pod: condition(pod, GATE).get("reason") == "NoCache")
    assert "nodeName" not in early["spec"]

    cluster.apply(cache)
    cluster.wait("--for=condition=Ready", "weightcache/smollm")
    # Admission guessed a GPU and this cache has none, so the pod is made again.
    assert name_of(cluster.ready_pod(ENGINES)) != name_of(early)
    cluster.kubectl("scale", "deployment/smollm", "--replicas=2")
    cluster.kubectl("rollout", "status", "deployment/smollm", "--timeout=300s")
    nodes = {pod["metadata"]["uid"]: pod["spec"]["nodeName"] for pod in cluster.pods(DAEMONS)}
    engines = cluster.pods(ENGINES)
    bound = {
        pod["metadata"]["annotations"]["weightcache.io/daemon-uid"]: pod["spec"]["nodeName"]
        for pod in engines
    }
    assert bound == nodes
    assert attached_weights(cluster, engines[1]) == weights_of("a.safetensors")

    # A new operator finds all as it should be, and so changes nothing.
    before = cluster.get("weightcache", "smollm")["status"]
    system.kubectl("delete", "pod", "-l", "app.kubernetes.io/component=controller")
    cluster.kubectl("scale", "deployment/smollm", "--replicas=3")
    cluster.kubectl("rollout", "status", "deployment/smollm", "--timeout=300s")
    assert cluster.get("weightcache", "smollm")["status"]["conditions"] == before["conditions"]
    assert {pod["metadata"]["uid"] for pod in cluster.pods(DAEMONS)} == set(nodes)
    assert "Ready: true of all" not in system.kubectl("logs", "deployment/weightcache-controller")


def test_a_new_model_replaces_daemon_and_engine_and_deletion_leaves_nothing(models, system):
    cluster = models("baseline", "a.safetensors", "b.safetensors")
    cache, deployment = tiny_example(cluster)
    cluster.apply(cache, deployment)
    first = cluster.ready_pod(ENGINES)

    cache["spec"]["model"] = "pvc://models/b.safetensors"
    cluster.apply(cache)
    second = await_pod(cluster, ENGINES, lambda pod: holds(pod, "Ready") and name_of(pod) != name_of(first))
    status = cluster.execute(name_of(second), "python3", "-m", "weightcache_daemon", "status", "--json")
    assert json.loads(status)["model"] == "pvc://models/b.safetensors"

    volume = cluster.get("pvc", "smollm-weightcache-sockets")["spec"]["volumeName"]
    agents = [name_of(pod) for pod in system.pods("app.kubernetes.io/component=node-agent")]

    def folders():
        return [agent for agent in agents if volume in system.execute(agent, "ls", "/sockets")]

    assert folders() == agents
    cluster.kubectl("delete", "weightcache", "smollm")
    until(lambda: volume not in cluster.kubectl("get", "pv,pvc") and not folders(), "the volume to go")
    # The claim is let go once the pod has finished, which is before the kubelet removes the pod.
    phases = {pod["status"]["phase"] for pod in cluster.get("pods", "-l", DAEMONS)["items"]}
    assert phases <= {"Succeeded", "Failed"}
    until(lambda: not cluster.get("pods", "-l", DAEMONS)["items"], "the daemon pod to go")


def test_a_deleted_claim_is_made_again_and_the_engine_keeps_its_python_path(models):
    cluster = models("baseline", "a.safetensors")
    cluster.kubectl("create", "configmap", "paths", "--from-literal=PYTHONPATH=/app/lib")
    cache, deployment = tiny_example(cluster)
    deployment["spec"]["template"]["spec"]["containers"][0]["envFrom"] = [{"configMapRef": {"name": "paths"}}]
    cluster.apply(cache, deployment)
    first = cluster.ready_pod(ENGINES)
    cluster.kubectl("delete", "pvc", "smollm-weightcache-sockets", "--wait=false")
    second = await_pod(cluster, ENGINES, lambda pod: holds(pod, "Ready") and name_of(pod) != name_of(first))
    probe = "import sys, weightcache; print('/app/lib' in sys.path, list(weightcache.attach().tensors))"
    assert cluster.execute(name_of(second), "python3", "-c", probe) == "True ['weight']\n"
