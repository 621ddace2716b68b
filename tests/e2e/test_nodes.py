"""A node that is drained, and one that is lost."""

import pytest

from tests.e2e.objects import (
    DAEMONS,
    attached_weights,
    await_reason,
    budget,
    is_going,
    node_of,
    serving,
    tiny_example,
    weights_of,
)
from tools.sandbox.cluster import until

# Kubernetes' own default is five minutes.
IMPATIENT = [
    {
        "key": "node.kubernetes.io/unreachable",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 1,
    }
]


@pytest.fixture
def on_last_node(models, workers):
    """A serving engine whose daemon prefers the last worker."""
    cluster = models("restricted", "a.safetensors")
    there = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": workers[-1:]}]
    }
    preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": there}]}
    template = {"affinity": {"nodeAffinity": preference}, "tolerations": IMPATIENT}
    cluster.apply(*tiny_example(cluster, podTemplate=template), budget(maxUnavailable=1))
    (engine,) = serving(cluster)
    assert node_of(engine) == workers[-1]
    return cluster, engine


def assert_rebuilt_elsewhere(cluster, old):
    (engine,), (daemon,) = serving(cluster, other_than=[old]), cluster.pods(DAEMONS)
    assert node_of(engine) == node_of(daemon) != node_of(old)
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert attached_weights(cluster, engine) == weights_of("a.safetensors")


def test_a_drain_moves_daemon_and_engine(on_last_node):
    cluster, engine = on_last_node
    try:
        ours = "--pod-selector=weightcache.io/role"
        cluster.kubectl("drain", node_of(engine), ours, "--delete-emptydir-data", "--timeout=300s")
        assert_rebuilt_elsewhere(cluster, engine)
    finally:
        cluster.kubectl("uncordon", node_of(engine))


def test_a_lost_nodes_replica_and_engine_are_made_again(system, local, reinstall, workers, on_last_node):
    cluster, engine = on_last_node
    system.release(rf"controller.nodeSelector.kubernetes\.io/hostname={workers[0]}")
    system.on_control_plane("ip", "link", "set", node_of(engine), "down")
    try:
        assert_rebuilt_elsewhere(cluster, engine)
        assert any(map(is_going, cluster.get("pods", "-l", DAEMONS)["items"]))
    finally:
        system.on_control_plane("ip", "link", "set", node_of(engine), "up")
        system.wait("--for=condition=Ready", f"node/{node_of(engine)}")
    until(lambda: len(cluster.get("pods", "-l", "weightcache.io/role")["items"]) == 2, "the old pods to go")
