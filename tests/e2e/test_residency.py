"""Tiers and parking on real pods, with a stand-in for the GPU's driver."""

from tests.e2e.objects import DAEMONS, await_event, await_pod, await_reason, holds, tiny_example, uid_of
from tools.sandbox.cluster import until


def memory_request(container):
    return container["resources"]["requests"]["memory"]


def test_status_shows_where_components_live_and_the_pods_memory_follows(advertise_gpus, models):
    advertise_gpus("1")
    cluster = models("restricted", "a.safetensors")
    components = [
        {"name": tier.lower(), "model": "pvc://models/a.safetensors", "engine": "safetensors", "tier": tier}
        for tier in ("Host", "Auto")
    ]
    cache, _ = tiny_example(cluster, gpus=1, components=components, residency={"idleSeconds": 1})
    cluster.kubectl("create", "quota", "tight", "--hard=requests.memory=3328Mi")
    until(lambda: cluster.get("quota", "tight")["status"].get("used"), "the quota to count")
    cluster.apply(cache)
    refused = await_reason(cluster, "smollm", "MemoryReserved", "ResizeRefused")
    assert "3329Mi" in refused["message"]
    assert "exceeded quota" in refused["message"]
    (first,) = cluster.pods(DAEMONS)

    cluster.kubectl("delete", "quota", "tight")
    cluster.kubectl("annotate", "weightcache", "smollm", "look=again")  # or it would wait for a minute
    await_reason(cluster, "smollm", "MemoryReserved", "Reserved")
    cluster.wait(
        "--for=jsonpath={.status.replicaStatuses[0].components[0].parked}=true", "weightcache/smollm"
    )
    parked = cluster.get("weightcache", "smollm")
    (replica,) = parked["status"]["replicaStatuses"]
    assert holds(parked, "Ready")
    assert replica["components"] == [
        {"name": "model", "tier": "GPU", "parked": True},
        {"name": "host", "tier": "Host", "parked": False},
        {"name": "auto", "tier": "Host", "parked": False},
    ]
    assert replica["placement"]["reason"] == "Skipped"
    await_event(cluster, "weightcache/smollm", "smollm-daemon-0: Skipped")
    resized = cluster.ready_pod(DAEMONS)
    (keeper,) = resized["status"]["containerStatuses"]
    assert (uid_of(resized), keeper["restartCount"], memory_request(keeper)) == (uid_of(first), 0, "3329Mi")
    assert cluster.get("weightcache", "smollm")["metadata"] == parked["metadata"]

    cluster.kubectl("delete", "pod", "-l", DAEMONS)
    successor = await_pod(cluster, DAEMONS, lambda pod: uid_of(pod) != uid_of(first))
    # No resize changes an init container, so this shows what the pod was made with.
    assert memory_request(successor["spec"]["initContainers"][0]) == "3329Mi"
    cluster.kubectl("delete", "weightcache", "smollm", "--cascade=foreground")  # frees the GPU
