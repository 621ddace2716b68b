"""`weightcache run` in a pod, put there by an annotation."""

import json
import re

import pytest

from tests.e2e.objects import bare_pod, name_of, never_unready, pod_spec, serving
from tools.sandbox.cluster import CommandError, until


def engines(cluster, pod, state, count):
    def logged():
        found = re.findall(rf"engine (\d+) {state}", cluster.kubectl("logs", name_of(pod)))
        return found if len(found) >= count else None

    return until(logged, f"{count} engines that {state}")


def tokens(cluster):
    """One request, with no second try."""
    url = f"/api/v1/namespaces/{cluster.namespace}/services/smollm:http/proxy/generate?tokens=8"
    return [json.loads(line)["token"] for line in cluster.kubectl("get", "--raw", url).splitlines()]


def test_the_examples_standby_takes_over_and_kubernetes_sees_no_gap(namespace):
    cluster = namespace("restricted")
    cache, deployment, service = cluster.example("standby.yaml")
    cluster.apply(cache, deployment, service)
    (pod,) = serving(cluster)
    first, standby = engines(cluster, pod, "is warm", 2)
    assert engines(cluster, pod, "serves", 1) == [first]
    before = until(lambda: tokens(cluster), "the Service")
    assert len(before) == 8

    cluster.execute(name_of(pod), "sh", "-c", f"kill -9 {first}")
    assert tokens(cluster) == before
    assert engines(cluster, pod, "serves", 2) == [first, standby]
    assert "memfd:weightcache" in cluster.execute(name_of(pod), "cat", f"/proc/{standby}/maps")
    assert len(set(engines(cluster, pod, "is warm", 3))) == 3
    assert never_unready(cluster, pod)
    assert cluster.get("pod", name_of(pod))["status"]["containerStatuses"][0]["restartCount"] == 0

    # SIGTERM ends the container, well and not by the kubelet's kill.
    cluster.execute(name_of(pod), "sh", "-c", "kill -TERM 1")
    ended = until(
        lambda: cluster.get("pod", name_of(pod))["status"]["containerStatuses"][0]["lastState"], "its end"
    )
    assert ended["terminated"]["exitCode"] == 0

    spec = pod_spec(deployment)
    del spec["containers"][0]["command"]
    hidden = bare_pod("hidden", spec, {"weightcache.io/cache": "smollm"})
    hidden["metadata"]["annotations"] = {"weightcache.io/run": "fork"}
    spec["containers"][0]["args"] = ["--port=1"]
    with pytest.raises(CommandError, match="write it out as `command`"):
        cluster.apply(hidden)
