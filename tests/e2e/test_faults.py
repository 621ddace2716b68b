"""Faults in the operator and the control plane. Serving engines stay ready through all of them."""

import pytest

from tests.e2e.history import fullest_replica, recording
from tests.e2e.objects import (
    CONTROLLERS,
    DAEMONS,
    attached_weights,
    await_reason,
    await_row,
    bare_pod,
    change,
    name_of,
    never_unready,
    program,
    serving,
    tiny_example,
    uid_of,
    weights_of,
)
from tools.sandbox.cluster import CommandError, until
from weightcache_operator.pods import volume_trial


@pytest.fixture
def bystander(models):
    """A serving engine, which must not notice."""
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    (engine,), daemons = serving(cluster), cluster.pods(DAEMONS)
    yield
    assert never_unready(cluster, engine)
    assert list(map(uid_of, cluster.pods(DAEMONS))) == list(map(uid_of, daemons))
    await_reason(cluster, "smollm", "Ready", "Ready")


@pytest.fixture
def dying_controller(system):
    """Takes the real one's place, with its account and arguments, and gives its log."""
    spec = system.get("deployment/weightcache-controller")["spec"]["template"]["spec"]
    unprobed = {field: value for field, value in spec["containers"][0].items() if not field.endswith("Probe")}
    spec["containers"] = [unprobed | {"command": program("dying_controller.py")}]
    system.kubectl("scale", "deployment/weightcache-controller", "--replicas=0")
    until(lambda: not system.get("pods", "-l", CONTROLLERS)["items"], "the real controller to end")
    system.apply(bare_pod("dying", spec, {}))
    yield lambda: system.kubectl("logs", "dying")
    system.kubectl("delete", "pod", "dying")
    system.kubectl("delete", "lease", "weightcache-controller")
    system.kubectl("scale", "deployment/weightcache-controller", "--replicas=1")


def restart_api_server(system):
    def started():
        lines = system.kubectl("get", "--raw", "/metrics").splitlines()
        return next(line for line in lines if line.startswith("process_start_time_seconds"))

    before = started()
    system.on_control_plane("kill", "-KILL", system.kubeconfig.with_name("apiserver.pid").read_text().strip())
    until(lambda: system.kubectl("get", "--raw", "/readyz") and started() != before, "the API server")


@pytest.mark.timeout(900)
def test_a_controller_that_is_killed_after_every_write_still_converges(models, bystander, dying_controller):
    cluster = models("restricted", "a.safetensors", "b.safetensors")
    with recording(cluster) as history:
        cluster.apply(*tiny_example(cluster, enginesPerReplica=1))
        first = serving(cluster)
        change(cluster, "weightcache/smollm", model="pvc://models/b.safetensors")
        (second,) = serving(cluster, other_than=first)
        assert attached_weights(cluster, second) == weights_of("b.safetensors")
        await_row(cluster, "1/1", "1/1", "Ready")
        until(lambda: volume_trial.verdict_on(*cluster.pods(DAEMONS)) is not None, "the trial's verdict")
        until(lambda: not cluster.pods(volume_trial.LABEL), "the trial's pod to go")
        volume = cluster.get("pvc", "smollm-weightcache-sockets")["spec"]["volumeName"]
        cluster.kubectl("delete", "weightcache", "smollm")
        until(lambda: volume not in cluster.kubectl("get", "pv"), "the volume to go")
    assert history.most(fullest_replica) == 1

    deaths = [line.split()[2:] for line in dying_controller().splitlines() if line.startswith("killed after")]
    steps = {
        (method, next(part for part in reversed(path.split("/")) if part.isalpha()))
        for method, path in deaths
    }
    assert steps >= {
        *(
            ("POST", what)
            for what in (
                "persistentvolumes",
                "persistentvolumeclaims",
                "secrets",
                "pods",
                "eviction",
                "poddisruptionbudgets",
            )
        ),
        *(("PATCH", "pods"), ("PATCH", "status"), ("PUT", "status"), ("PATCH", "smollm")),
        *(("DELETE", "pods"), ("DELETE", "persistentvolumes")),
    }


def test_pods_deleted_in_a_gap_of_the_watch_and_a_restart_of_the_api_server(system, local, models, bystander):
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster, enginesPerReplica=1))
    first = serving(cluster)
    (controller,) = system.pods(CONTROLLERS)
    cut_off = ("blackhole", controller["status"]["podIP"])
    system.on_control_plane("ip", "route", "add", *cut_off)
    try:
        cluster.kubectl("delete", "pod", "smollm-daemon-0", "--force")
        restart_api_server(system)  # and with it goes the history that would have closed the gap
        assert never_unready(cluster, first[0])
    finally:
        system.on_control_plane("ip", "route", "del", *cut_off)
    second = serving(cluster, other_than=first)
    cluster.kubectl("delete", "pod", name_of(second[0]))
    serving(cluster, other_than=second)
    (after,) = system.pods(CONTROLLERS)
    assert after["status"]["containerStatuses"] == controller["status"]["containerStatuses"]


def test_of_two_controllers_one_leads_and_the_other_takes_over(system, reinstall, models):
    def leading():
        def metrics(pod):
            return system.kubectl(
                "get", "--raw", f"/api/v1/namespaces/{system.namespace}/pods/{pod}:8081/proxy/metrics"
            )

        return [
            pod for pod in map(name_of, system.pods(CONTROLLERS)) if "operator_leader 1.0" in metrics(pod)
        ]

    system.release("controller.replicas=2")
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    first = serving(cluster)
    (leader,) = leading()
    (standby,) = set(map(name_of, system.pods(CONTROLLERS))) - {leader}
    assert "Bound" not in system.kubectl("logs", standby)
    system.kubectl("delete", "pod", leader)
    cluster.kubectl("delete", "pod", name_of(first[0]))
    serving(cluster, other_than=first)
    assert until(leading, "the new pod's metrics") == [standby]


def test_an_outage_of_the_webhook_stops_only_labelled_pods(system, bystander, namespace):
    cluster = namespace("baseline")
    create = ("run", "pod", "--image=any", "--dry-run=server")
    system.kubectl("scale", "deployment/weightcache-webhook", "--replicas=0")
    try:
        system.wait("--for=delete", "pod", "-l", "app.kubernetes.io/component=webhook")
        assert "created" in cluster.kubectl(*create, "--labels=app=plain")
        with pytest.raises(CommandError, match="failed calling webhook"):
            cluster.kubectl(*create, "--labels=weightcache.io/cache=smollm")
    finally:
        system.kubectl("scale", "deployment/weightcache-webhook", "--replicas=2")
        system.kubectl("rollout", "status", "deployment/weightcache-webhook", "--timeout=300s")
        cluster.await_webhook()
