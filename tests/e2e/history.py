"""Every state that a namespace's pods pass through, so that a test can check what must never happen."""

import json
import subprocess
import tempfile
from contextlib import contextmanager

from tests.e2e.objects import bare_pod, daemon_of, holds, is_going, uid_of
from tools.sandbox.cluster import until
from weightcache_operator.pods.parts import restricted

_NEVER_RUN = {
    "schedulingGates": [{"name": "never"}],
    "containers": [{"name": "none", "image": "none", "securityContext": restricted()}],
}


class History(list):
    """Of moments, each a list of pods."""

    def most(self, measure):
        return max(map(measure, self))

    def least(self, measure):
        return min(map(measure, self))


def with_role(pods, role):
    return [pod for pod in pods if pod["metadata"].get("labels", {}).get("weightcache.io/role") == role]


def ready_engines(pods):
    return sum(holds(pod, "Ready") and not is_going(pod) for pod in with_role(pods, "engine"))


def fullest_replica(pods):
    """Terminating engines count, as they still have their memory."""
    running = (pod for pod in with_role(pods, "engine") if pod["status"]["phase"] in ("Pending", "Running"))
    bound = [daemon for daemon in map(daemon_of, running) if daemon]
    return max(map(bound.count, bound), default=0)


@contextmanager
def recording(cluster):
    """The history is filled in on exit."""
    url = f"/api/v1/namespaces/{cluster.namespace}/pods"
    start = json.loads(cluster.kubectl("get", "--raw", url))
    watch = f"{url}?watch=1&resourceVersion={start['metadata']['resourceVersion']}"
    history = History([start["items"]])
    with tempfile.NamedTemporaryFile("w+") as log:
        with subprocess.Popen(
            cluster.command("kubectl", "get", "--raw", watch), stdout=log, env=cluster.env
        ) as process:
            try:
                yield history
                cluster.apply(bare_pod(f"end-{id(history)}", _NEVER_RUN, {}))
                with open(log.name) as written:
                    until(
                        lambda: written.seek(0) == 0 and str(id(history)) in written.read(),
                        "the watch to catch up",
                    )
            finally:
                process.kill()
        log.seek(0)
        pods = {uid_of(pod): pod for pod in start["items"]}
        for event in (json.loads(line) for line in log if line.endswith("\n")):
            pods[uid_of(event["object"])] = event["object"]
            if event["type"] == "DELETED":
                del pods[uid_of(event["object"])]
            history.append(list(pods.values()))
