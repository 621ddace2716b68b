"""Whatever is deleted first, nothing stays behind."""

import pytest

from tests.e2e.objects import ATTACH, bare_pod, hurry, name_of, pod_spec, serving, tiny_example, volumes
from tools.sandbox.cluster import until

ORDERS = [
    ("namespace",),
    ("pods", "claim", "cache"),
    ("release", "cache", "pods"),
    ("release", "namespace"),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_no_order_of_deletion_leaves_a_volume_a_claim_or_a_finalizer(system, models, order, request):
    if "release" in order:
        request.getfixturevalue("reinstall")
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    serving(cluster)
    assert len(volumes(cluster)) == 1
    what = {
        "pods": ["deployments,pods", "--all"],
        "cache": ["weightcache", "smollm"],
        "claim": ["pvc", "smollm-weightcache-sockets"],
        "namespace": ["namespace", cluster.namespace],
    }
    for part in order:
        if part == "release":
            system.run("helm", "uninstall", "weightcache", "--wait")
        else:
            cluster.kubectl("delete", *what[part], "--wait=false")

    if "namespace" in order:
        until(lambda: hurry(system, cluster.namespace), "the namespace to go")

    def left():
        owned = cluster.get("pods,pvc,secrets", "-l", "weightcache.io/role")["items"]
        return [*owned, *cluster.get("weightcaches")["items"], *volumes(cluster)]

    until(lambda: not left(), "everything to go")


def test_a_finished_engine_keeps_its_log_and_not_the_claim(system, models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster)
    spec = pod_spec(deployment) | {"restartPolicy": "Never"}
    spec["containers"][0]["command"] = ["python3", "-c", ATTACH]
    job = bare_pod("job", spec, {"weightcache.io/cache": "smollm"})
    cluster.apply(cache, job)
    cluster.wait("--for=jsonpath={.status.phase}=Succeeded", "pod/job")
    (volume,) = map(name_of, volumes(cluster))
    agents = [name_of(pod) for pod in system.pods("app.kubernetes.io/component=node-agent")]

    def folders():
        return [agent for agent in agents if volume in system.execute(agent, "ls", "/sockets")]

    assert folders() == agents
    cluster.kubectl("delete", "weightcache", "smollm")
    until(lambda: not (volumes(cluster) or folders()), "the volume and its folders to go")
    assert [name_of(claim) for claim in cluster.get("pvc")["items"]] == ["models"]
    assert cluster.kubectl("logs", "job").startswith("[")
