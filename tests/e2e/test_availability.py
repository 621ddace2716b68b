"""With the label, a workload is no less available than its control, whatever is rolled out."""

import pytest
from kubernetes.utils import parse_quantity

from tests.e2e.history import fullest_replica, ready_engines, recording
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    GATE,
    IDLE,
    await_event,
    await_gate,
    await_reason,
    await_row,
    bare_pod,
    budget,
    daemon_of,
    following,
    loads,
    never_unready,
    node_of,
    pod_spec,
    serving,
    uid_of,
)
from tests.e2e.pairs import answering_example, both_rolled_out, change_engines, no_failed_request, roll_both
from tests.e2e.test_gpu_routes import dra_plugins, offer_dra  # noqa: F401
from tools.sandbox.cluster import condition, until
from weightcache_operator.pods.parts import picked
from weightcache_operator.pods.selectors import PREFERRED

MISS = "import weightcache as w; w.attach(wanted=w.Wanted(model='org/other'))"
# Each with the reason that status gives, and some words of its Event.
BAD_TEMPLATES = [
    ({"image": "absent:1", "imagePullPolicy": "Never"}, "ErrImageNeverPull", "absent:1"),
    ({"command": ["python3", "-c", "exit(3)"]}, "EngineCrashed", "exited with status 3"),
    ({"resources": {"requests": {"cpu": "999"}}}, "Unschedulable", "Insufficient cpu"),
    (
        {"command": ["python3", "-c", "b'x' * (1 << 30)"], "resources": {"limits": {"memory": "100Mi"}}},
        "OutOfMemory",
        "status 137",
    ),
    ({"command": ["python3", "-c", MISS]}, "CacheMiss", "wanted org/other"),
    ({"readinessProbe": {"tcpSocket": {"port": 1}}}, "EngineStarting", None),
]


@pytest.fixture
def cluster(models):
    """Its pods go before the next test needs the GPUs."""
    yield (made := models("restricted", "a.safetensors"))
    made.kubectl("delete", "deployments,weightcaches", "--all", "--cascade=foreground", "--timeout=300s")


@pytest.fixture
def offer_gpus(request, advertise_gpus, kind):
    request.getfixturevalue("offer_dra")() if "DRA" in kind else advertise_gpus("1")


def test_no_bad_rollout_touches_the_serving_pod_and_each_has_its_reason(advertise_gpus, cluster):
    advertise_gpus("1")
    cluster.apply(*answering_example(cluster, gpus=1))
    (first,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    with no_failed_request(cluster):
        for template, reason, words in BAD_TEMPLATES:
            change_engines(cluster, **template)
            # A pod that does not fit beside its predecessor is tried on the other node too.
            await_row(cluster, "2/2" if reason == "Unschedulable" else "1/1", "1/2", reason)
            if words:
                assert words in await_reason(cluster, "smollm", "Degraded", reason)["message"]
                await_event(cluster, "deployment/smollm", words)
            roll_both(cluster, "undo")
            await_row(cluster, "1/1", "1/1", "Ready")
        assert never_unready(cluster, first)

        roll_both(cluster, "restart")
        both_rolled_out(cluster)
    (second,) = serving(cluster, other_than=[first])
    assert (daemon_of(second), loads(cluster, daemon)) == (uid_of(daemon), 1)


def test_a_successor_that_needs_a_gpu_of_its_own_waits_for_one_and_no_budget_hangs_it(
    advertise_gpus, cluster
):
    advertise_gpus("1")
    example = answering_example(cluster, engines=2, gpus=1, replicas=2, enginesPerReplica=1)
    cluster.apply(*example, budget(minAvailable=2))
    old = serving(cluster, 2)
    with no_failed_request(cluster), recording(cluster) as history:
        roll_both(cluster, "restart")
        said = condition(await_gate(cluster, "Unschedulable"), GATE)["message"]
        assert "cannot start beside the pod that it replaces" in said
        await_event(cluster, "deployment/smollm", "Insufficient nvidia.com/gpu")
        assert all(never_unready(cluster, pod) for pod in old)
        advertise_gpus("2")
        both_rolled_out(cluster)
        new = serving(cluster, 2, other_than=old)
        until(lambda: len(cluster.pods(DAEMONS)) == 2, "the idle replica to go")
    assert (history.most(fullest_replica), history.least(ready_engines)) == (1, 2)
    assert set(map(uid_of, cluster.pods(ENGINES))) == set(map(uid_of, new))
    await_row(cluster, "2/2", "2/2", "Ready")


@pytest.mark.parametrize(
    "kind",
    [
        "target",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("explicit", "explicit DRA", "target DRA")),
    ],
)
def test_an_engine_that_does_not_fit_beside_its_daemon_ends_on_a_node_that_takes_both(
    offer_gpus, cluster, workers, kind
):
    cache, deployment, *_ = answering_example(cluster, gpus=1)
    full, free = workers[:2]
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [full]}]}
    pod_spec(deployment)["affinity"] = {"nodeAffinity": {PREFERRED: [{"weight": 100, "preference": there}]}}
    if "target" in kind:
        following(cache, deployment)
    else:
        cache["spec"]["podTemplate"] = picked(pod_spec(deployment), ["affinity"])
    # The nodes share this machine's disk, so the first has too little of it only in the scheduler's books.
    most = parse_quantity(cluster.get("node", full)["status"]["allocatable"]["ephemeral-storage"]) * 2 // 3
    (engine,) = pod_spec(deployment)["containers"]
    engine.setdefault("resources", {})["requests"] = {"ephemeral-storage": str(most)}
    other = picked(engine, ("name", "image", "securityContext")) | {"command": IDLE}
    other["resources"] = {"requests": engine["resources"]["requests"]}
    cluster.apply(bare_pod("tenant", {"nodeName": full, "containers": [other]}, {}), cache, deployment)
    await_event(cluster, "deployment/smollm", "Insufficient ephemeral-storage")
    (placed,) = serving(cluster)
    assert node_of(placed) == free
    await_row(cluster, "1/1", "1/1", "Ready")
    until(lambda: not cluster.pods("weightcache.io/role=scout"), "the scout to go")
    cluster.kubectl("delete", "pod", "tenant")  # or its node would refuse the next one
