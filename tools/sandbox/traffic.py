"""Steady requests to Services, from a pod beside them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tools.sandbox.cluster import Cluster, until
from tools.sandbox.images import OPERATOR
from weightcache_operator.pods.parts import restricted

_POD = "requester"


class Outcome(NamedTuple):
    sent: int
    failed: int
    # In seconds, between two answers.
    longest_pause: float


@contextmanager
def steady_requests(
    cluster: Cluster, services: Sequence[str], path: str = "/"
) -> Iterator[dict[str, Outcome]]:
    """The outcomes are filled in on exit, once each Service has answered again."""
    urls = [f"{name}=http://{cluster.get('service', name)['spec']['clusterIP']}{path}" for name in services]
    container = {
        "name": _POD,
        "image": cluster.image_prefix + OPERATOR.name,
        "command": ["python3", "-c", Path(__file__).with_name("requester.py").read_text(), *urls],
        "securityContext": restricted(),
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": _POD}, "spec": spec})

    def counts() -> dict[str, dict[str, float]]:
        return dict(json.loads(cluster.kubectl("logs", _POD, "--tail=1") or "{}"))

    def after_more_answers() -> dict[str, dict[str, float]]:
        before = until(counts, "the requester")

        def all_answered() -> dict[str, dict[str, float]]:
            now = counts()
            return now if all(now[at]["answered"] > before[at]["answered"] + 2 for at in services) else {}

        return until(all_answered, f"answers from {', '.join(services)}")

    outcomes: dict[str, Outcome] = {}
    try:
        after_more_answers()
        yield outcomes
        for name, each in after_more_answers().items():
            outcomes[name] = Outcome(int(each["sent"]), int(each["failed"]), each["longest_pause"])
    finally:
        cluster.kubectl("delete", "pod", _POD)
