"""Caches that follow a workload."""

import json

from tests.e2e.objects import (
    DAEMONS,
    attached_weights,
    await_event,
    await_reason,
    await_row,
    change,
    daemon_of,
    following,
    loads,
    name_of,
    node_of,
    pod_spec,
    rolled_out,
    serving,
    set_label,
    tiny_example,
    uid_of,
    weights_of,
)
from tests.e2e.pairs import answering_example, no_failed_request
from tools.sandbox.cluster import until


def label(cluster, value):
    set_label(cluster, value)
    rolled_out(cluster)


def daemons(cluster):
    return set(map(uid_of, cluster.pods(DAEMONS)))


def test_the_label_goes_on_and_off_under_load_and_replicas_follow_an_autoscaler(advertise_gpus, models):
    advertise_gpus("1")
    cluster = models("restricted", "a.safetensors")
    cache, deployment, *others = answering_example(cluster)
    following(cache, deployment)
    del deployment["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"]
    cluster.apply(cache)
    await_reason(cluster, "smollm", "Ready", "TargetNotFound")
    cluster.apply(deployment, *others)

    def autoscale(count):
        """There is no metrics server, but its controller holds a workload to the bounds all the same."""
        spec = {"scaleTargetRef": {"apiVersion": "apps/v1", **cache["spec"]["targetRef"]}}
        spec |= {"minReplicas": count, "maxReplicas": count}
        kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
        cluster.apply({**kind, "metadata": {"name": "smollm"}, "spec": spec})

    with no_failed_request(cluster):
        label(cluster, "smollm")
        await_row(cluster, "1/1", "1/1", "Ready")
        await_event(cluster, "deployment/smollm", "in place of those that it asked for (1)")
        autoscale(3)
        await_row(cluster, "2/3", "2/3", "Unschedulable")
        (pending,) = (pod for pod in cluster.pods(DAEMONS) if not node_of(pod))
        assert "schedulingGates" not in pending["spec"]
        assert pending["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        autoscale(1)
        await_row(cluster, "2/2", "1/1", "Ready")
        kept = daemons(cluster)
        autoscale(2)
        assert set(map(daemon_of, serving(cluster, 2))) == kept
        assert [loads(cluster, pod) for pod in cluster.pods(DAEMONS)] == [1, 1]
        autoscale(1)
        await_row(cluster, "2/2", "1/1", "Ready")
        cluster.kubectl("delete", "horizontalpodautoscaler", "smollm")
        # Both GPUs are the cache's, so the unlabelled pod starts only if the idle one is freed.
        label(cluster, None)
    await_row(cluster, "0/0", "0/0", "NoEngines")

    change(cluster, "weightcache/smollm", retainSeconds=0)
    label(cluster, "smollm")
    cluster.kubectl("scale", "deployment/smollm", "--replicas=0")
    await_row(cluster, "0/0", "0/0", "ScaledToZero")
    cluster.kubectl("scale", "deployment/smollm", "--replicas=1")
    await_row(cluster, "1/1", "1/1", "Ready")
    cluster.kubectl("delete", "deployments,weightcaches", "--all", "--cascade=foreground")  # frees the GPUs


def test_a_stateful_set_gives_its_cache_a_user_and_a_node_and_is_restarted_for_a_new_model(models, workers):
    cluster = models("restricted", "a.safetensors", "b.safetensors")
    cache, stateful = tiny_example(cluster)
    image, stateful["kind"] = pod_spec(stateful)["containers"][0]["image"], "StatefulSet"
    following(cache, stateful)
    pod_spec(stateful)["containers"][0] |= {"image": image, "resources": {}}
    pod_spec(stateful)["nodeSelector"] = {"kubernetes.io/hostname": workers[-1]}
    cluster.apply(stateful, cache)
    (first,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    assert (node_of(daemon), cluster.execute(name_of(daemon), "id", "-u")) == (workers[-1], "1000\n")

    change(cluster, "weightcache/smollm", model="/models/typo.safetensors")
    await_reason(cluster, "smollm", "Degraded", "ModelNotFound")
    assert list(map(uid_of, serving(cluster))) == [uid_of(first)]
    change(cluster, "weightcache/smollm", model="/models/b.safetensors")
    (second,) = serving(cluster, other_than=[first])
    assert attached_weights(cluster, second) == weights_of("b.safetensors")
    await_row(cluster, "1/1", "1/1", "Ready")


def test_auto_makes_a_cache_that_goes_with_its_label_or_its_workload(namespace):
    """No vLLM runs here. test_vllm.py has a real one."""
    cluster = namespace("baseline")
    deployment, _ = cluster.example("vllm.yaml")
    deployment["spec"]["selector"]["matchLabels"] = deployment["spec"]["template"]["metadata"]["labels"]
    other = json.loads(json.dumps(deployment).replace('"vllm"', '"smollm"'))
    del other["spec"]["selector"]["matchLabels"]["weightcache.io/cache"]
    cluster.apply(deployment, other)
    for name in ("vllm-deployment", "smollm-deployment"):
        await_row(cluster, "0/1", "0/1", "Unschedulable", name=name)
    assert "hf://Qwen/Qwen3-8B" in cluster.kubectl("get", "weightcache", "vllm-deployment")

    cluster.kubectl("delete", "deployment", "vllm")
    change(
        cluster,
        "deployment/smollm",
        replicas=0,
        template={"metadata": {"labels": {"weightcache.io/cache": None}}},
    )
    until(lambda: not cluster.get("weightcaches,pods")["items"], "the caches and their pods to go")
