"""A node that is drained, and one that is lost."""

import pytest

from tests.e2e.objects import (
    DAEMONS,
    attached_weights,
    await_reason,
    budget,
    is_going,
    name_of,
    never_unready,
    node_of,
    serving,
    tiny_example,
    uid_of,
    weights_of,
)
from tests.e2e.pairs import answering_example, no_failed_request
from tools.sandbox.cluster import CommandError, until

OURS = "--pod-selector=weightcache.io/role"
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
def on_last_node(request, models, workers):
    """A serving engine whose daemon prefers the last worker."""
    example = getattr(request, "param", tiny_example)
    cluster = models("restricted", "a.safetensors")
    there = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": workers[-1:]}]
    }
    preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": there}]}
    template = {"affinity": {"nodeAffinity": preference}, "tolerations": IMPATIENT}
    cluster.apply(*example(cluster, podTemplate=template), budget(maxUnavailable=1))
    (engine,) = serving(cluster)
    assert node_of(engine) == workers[-1]
    return cluster, engine


def assert_rebuilt_elsewhere(cluster, old):
    (engine,) = serving(cluster, other_than=[old])
    until(lambda: len(cluster.pods(DAEMONS)) == 1, "the idle replica to go")
    (daemon,) = cluster.pods(DAEMONS)
    assert node_of(engine) == node_of(daemon) != node_of(old)
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert attached_weights(cluster, engine) == weights_of("a.safetensors")


def test_a_drain_moves_daemon_and_engine(on_last_node):
    cluster, engine = on_last_node
    try:
        cluster.kubectl("drain", node_of(engine), OURS, "--delete-emptydir-data", "--timeout=300s")
        assert_rebuilt_elsewhere(cluster, engine)
    finally:
        cluster.kubectl("uncordon", node_of(engine))


@pytest.mark.parametrize("on_last_node", [answering_example], indirect=True)
def test_a_drain_that_is_given_up_changes_nothing_and_a_pod_deleted_on_a_cordoned_node_moves(on_last_node):
    cluster, engine = on_last_node
    cluster.apply(budget(maxUnavailable=0))
    (daemon,) = until(lambda: cluster.pods("weightcache.io/guarded"), "the daemon's own budget")
    try:
        refusal = r'(?s)"smollm-daemon-0".*disruption budget'
        with no_failed_request(cluster), pytest.raises(CommandError, match=refusal):
            cluster.kubectl("drain", node_of(engine), OURS, "--delete-emptydir-data", "--timeout=6s")
        assert never_unready(cluster, engine)
        assert list(map(uid_of, cluster.pods(DAEMONS))) == [uid_of(daemon)]

        cluster.kubectl("delete", "pod", name_of(engine))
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
