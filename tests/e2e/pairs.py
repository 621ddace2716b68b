"""A labelled Deployment and its unlabelled control, both with Services, which get the same treatment."""

import json
from contextlib import contextmanager

from tests.e2e.objects import pod_spec, program, rolled_out, tiny_example
from tools.sandbox.traffic import steady_requests

BOTH = ("smollm", "control")


def answering_example(cluster, engines=1, **spec):
    """The cache, and the Deployment and Service of each."""
    cache, deployment = tiny_example(cluster, engines, **spec)
    deployment["spec"]["strategy"] = {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}
    pod_spec(deployment)["containers"][0] |= {
        "command": program("answering.py"),
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1, "timeoutSeconds": 10},
        "lifecycle": {"preStop": {"sleep": {"seconds": 8}}},  # until every node has dropped it
    }
    labelled = [deployment, cluster.example("smollm.yaml")[2]]
    return cache, *labelled, *control_of(*labelled)


def control_of(deployment, service):
    control = json.loads(json.dumps([deployment, service]).replace('"smollm"', '"control"'))
    control[0]["spec"]["template"]["metadata"]["labels"].pop("weightcache.io/cache", None)
    return control


def change_engines(cluster, **container):
    patch = {"spec": {"template": {"spec": {"containers": [{"name": "engine", **container}]}}}}
    for name in BOTH:
        cluster.kubectl("patch", "deployment", name, "-p", json.dumps(patch))


def roll_both(cluster, how):
    cluster.kubectl("rollout", how, *(f"deployment/{name}" for name in BOTH))


def both_rolled_out(cluster):
    for name in BOTH:
        rolled_out(cluster, name)


@contextmanager
def no_failed_request(cluster, path="/"):
    both_rolled_out(cluster)
    with steady_requests(cluster, BOTH, path) as outcomes:
        yield
    print(outcomes)
    assert {name: each.failed for name, each in outcomes.items()} == dict.fromkeys(BOTH, 0)
