"""Whatever is deleted first, nothing stays behind."""

import pytest

from tests.e2e.objects import ATTACH, bare_pod, hurry, name_of, pod_spec, serving, tiny_example, volumes
from tools.sandbox.cluster import until


def everything_of(cluster):
    owned = cluster.get("pods,pvc,secrets", "-l", "weightcache.io/role")["items"]
    return [*owned, *cluster.get("weightcaches")["items"], *volumes(cluster)]


@pytest.mark.parametrize(
    ("is_uninstalled", "order"), [(False, ["pods", "claim", "cache"]), (True, ["cache", "pods"])]
)
def test_no_order_of_deletion_leaves_a_volume_a_claim_or_a_finalizer(
    system, models, is_uninstalled, order, request
):
    """One namespace is deleted whole, and the other is emptied in this order."""
    if is_uninstalled:
        request.getfixturevalue("reinstall")
    whole, emptied = both = [models("restricted", "a.safetensors") for _ in range(2)]
    for cluster in both:
        cluster.apply(*tiny_example(cluster))
    for cluster in both:
        serving(cluster)
        assert len(volumes(cluster)) == 1
    if is_uninstalled:
        system.run("helm", "uninstall", "weightcache", "--wait")
    whole.kubectl("delete", "namespace", whole.namespace, "--wait=false")
    what = {
        "pods": ["deployments,pods", "--all"],
        "cache": ["weightcache", "smollm"],
        "claim": ["pvc", "smollm-weightcache-sockets"],
    }
    for part in order:
        emptied.kubectl("delete", *what[part], "--wait=false")

    until(lambda: hurry(system, whole.namespace), "the namespace to go")
    until(lambda: not any(map(everything_of, both)), "everything to go")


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
