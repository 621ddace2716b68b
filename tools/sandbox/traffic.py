"""Steady requests to Services, from a pod beside them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tools.sandbox.cluster import Cluster, until
from tools.sandbox.images import OPERATOR
from weightcache_operator.pods.parts import restricted

REQUESTER = Path(__file__).with_name("requester.py")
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
    urls = [f"{name}=http://{cluster.get('service', name)['spec']['clusterIP']}{path}" for name in services]
    container = {
        "name": _POD,
        "image": cluster.image_prefix + OPERATOR.name,
        "command": ["python3", "-c", REQUESTER.read_text(), *urls],
        "securityContext": restricted(),
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": _POD}, "spec": spec})
    try:
        with counting(lambda: cluster.kubectl("logs", _POD, "--tail=1")) as outcomes:
            yield outcomes
    finally:
        cluster.kubectl("delete", "pod", _POD)


@contextmanager
def counting(last_line: Callable[[], str]) -> Iterator[dict[str, Outcome]]:
    """Reads a requester's output. The outcomes are filled in on exit, once everything has answered again."""

    def after_more_answers() -> Any:
        # The last line may lack answers that came before this call, so the next one is the start.
        old = until(last_line, "the requester")
        before = json.loads(until(lambda: new if (new := last_line()) != old else "", "its next line"))

        def all_answered() -> Any:
            now = json.loads(last_line())
            return all(now[name]["answered"] > before[name]["answered"] + 2 for name in now) and now

        return until(all_answered, f"answers from {', '.join(before)}")

    outcomes: dict[str, Outcome] = {}
    after_more_answers()
    yield outcomes
    for name, each in after_more_answers().items():
        outcomes[name] = Outcome(int(each["sent"]), int(each["failed"]), each["longest_pause"])
