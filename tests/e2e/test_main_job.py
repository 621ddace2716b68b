"""The example, as it is shipped, from `kubectl apply` to a replaced engine."""

import json

from tests.e2e.objects import GATE, holds, loads, name_of
from tools.sandbox.cluster import condition, until
from tools.sandbox.images import ENGINE, MODEL

READABLE_WEIGHTS = """
import os
for folder, children, files in os.walk("/"):
    children[:] = [child for child in children if os.path.join(folder, child) not in ("/proc", "/sys")]
    for path in (os.path.join(folder, file) for file in files if file.endswith(".safetensors")):
        if os.access(path, os.R_OK):
            print(path)
"""


def _restarted_and_ready(cluster, pod):
    """The new keeper's log."""
    keeper = cluster.get("pod", pod)["status"]["containerStatuses"][0]
    return keeper["restartCount"] == 1 and keeper["ready"] and cluster.kubectl("logs", pod)


def test_a_replaced_engine_serves_the_same_tokens_with_no_weight_file(namespace):
    cluster = namespace("restricted")
    cluster.apply(*cluster.example("smollm.yaml"))
    cluster.wait("--for=jsonpath={.status.readyEngines}=1", "weightcache/smollm")

    header, row = (line.split() for line in cluster.kubectl("get", "weightcaches").splitlines())
    assert header == ["NAME", "MODEL", "READY", "ENGINES", "STATUS", "SIZE", "AGE"]
    assert row[:6] == ["smollm", f"hf://{MODEL}", "1/1", "1/1", "Ready", "256.6MiB"]
    cache = cluster.get("weightcache", "smollm")
    assert {each["type"]: each["status"] for each in cache["status"]["conditions"]} == {
        "Scheduled": "True",
        "WeightsLoaded": "True",
        "Autotuned": "False",
        "WorkspaceReleased": "True",
        "Ready": "True",
        "UpToDate": "True",
        "Degraded": "False",
    }

    daemon = cluster.ready_pod("weightcache.io/role=daemon")  # by the kubelet's gRPC probe
    first = cluster.ready_pod("app=smollm")
    assert first["spec"]["readinessGates"] == [{"conditionType": GATE}]
    assert holds(first, GATE)
    disk = json.loads(cluster.execute(name_of(daemon), *ENGINE.entrypoint, MODEL, "--baseline"))
    assert (len(disk["tokens"]), disk["shared_weights"]) == (32, 0)
    assert cluster.generate("smollm")["tokens"] == disk["tokens"]

    cluster.kubectl("delete", "pod", name_of(first))
    second = cluster.ready_pod("app=smollm")
    answer = cluster.generate("smollm")
    assert name_of(second) != name_of(first)
    assert second["spec"]["nodeName"] == daemon["spec"]["nodeName"]
    assert answer["tokens"] == disk["tokens"]
    assert answer["shared_weights"] == answer["weights"] == disk["weights"]
    assert "memfd:weightcache" in cluster.execute(name_of(second), "cat", "/proc/1/maps")
    report = cluster.execute(name_of(second), "python3", "-m", "weightcache_daemon", "doctor")
    assert {line.split()[0] for line in report.splitlines()} == {"ok"}
    assert "256.6MiB mapped and read" in report

    # The engine has no weight file that it could read, by a search that does find the daemon's.
    assert cluster.execute(name_of(second), "python3", "-c", READABLE_WEIGHTS) == ""
    assert "model.safetensors" in cluster.execute(name_of(daemon), "python3", "-c", READABLE_WEIGHTS)
    # Nor did the daemon load them again.
    assert loads(cluster, daemon) == 1
    after = cluster.get("pod", name_of(daemon))
    assert after["metadata"]["uid"] == daemon["metadata"]["uid"]
    assert after["status"]["containerStatuses"][0]["restartCount"] == 0

    # Nor does a restarted keeper: the engine hands the weights back. A second signal skips the drain.
    cluster.execute(name_of(daemon), "sh", "-c", "kill -TERM 1; kill -INT 1")
    log = until(lambda: _restarted_and_ready(cluster, name_of(daemon)), "the keeper's restart")
    assert "Checking the weights" in log
    assert "Loading " not in log
    survivor = cluster.ready_pod("app=smollm")
    assert name_of(survivor) == name_of(second)
    assert condition(survivor, GATE) == condition(second, GATE)  # with its time, so it never closed
    assert cluster.generate("smollm")["tokens"] == disk["tokens"]

    # The daemon waits for this engine's lease, so it goes only because the engine is evicted.
    cluster.kubectl("delete", "weightcache", "smollm")
    until(lambda: not cluster.get("pods", "-l", "weightcache.io/role=daemon")["items"], "the daemon to go")
    (third,) = cluster.pods("app=smollm")
    assert name_of(third) != name_of(second)
    until(lambda: condition(cluster.get("pod", name_of(third)), GATE).get("reason") == "NoCache", "NoCache")
