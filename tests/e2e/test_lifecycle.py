"""Gates, failures and changes, with tiny models and idle engines."""

from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    GATE,
    attached_weights,
    await_event,
    await_pod,
    await_reason,
    holds,
    name_of,
    pod_spec,
    tiny_example,
    weights_of,
    write_models,
)
from tools.sandbox.cluster import condition


def test_a_missing_model_keeps_the_gate_closed_until_it_appears_and_a_deleted_claim_is_made_again(
    models, workers
):
    cluster = models("baseline")
    cluster.kubectl("create", "configmap", "paths", "--from-literal=PYTHONPATH=/app/lib")
    cache, deployment = tiny_example(cluster)
    pod_spec(deployment)["containers"][0]["envFrom"] = [{"configMapRef": {"name": "paths"}}]
    cluster.apply(cache, deployment)
    ready = await_reason(cluster, "smollm", "Ready", "ModelNotFound")
    assert ready["status"] == "False"
    assert "pvc://models/a.safetensors" in ready["message"]
    assert holds(cluster.get("weightcache", "smollm"), "Degraded")

    def is_up_and_told(pod):
        return holds(pod, "ContainersReady") and condition(pod, GATE).get("reason") == "ModelNotFound"

    engine = await_pod(cluster, ENGINES, is_up_and_told)
    assert not holds(engine, GATE)
    assert not holds(engine, "Ready")
    for what in ("weightcache/smollm", f"pod/{name_of(engine)}"):
        await_event(cluster, what, "a.safetensors")

    write_models(cluster, workers, ["a.safetensors"])
    assert name_of(cluster.ready_pod(ENGINES)) == name_of(engine)
    await_reason(cluster, "smollm", "Ready", "Ready")

    cluster.kubectl("delete", "pvc", "smollm-weightcache-sockets", "--wait=false")
    second = await_pod(cluster, ENGINES, lambda pod: holds(pod, "Ready") and name_of(pod) != name_of(engine))
    probe = "import sys, weightcache; print('/app/lib' in sys.path, list(weightcache.attach().tensors))"
    assert cluster.execute(name_of(second), "python3", "-c", probe) == "True ['weight']\n"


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
