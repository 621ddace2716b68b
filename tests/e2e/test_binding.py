"""Which replica an engine pod gets, and what happens when there is no room."""

import copy

from tests.e2e.history import fullest_replica, recording
from tests.e2e.objects import (
    DAEMONS,
    GATE,
    await_event,
    await_gate,
    bare_pod,
    change,
    daemon_of,
    loads,
    name_of,
    never_unready,
    node_of,
    pod_spec,
    serving,
    tiny_example,
    uid_of,
    write_models,
)
from tools.sandbox.cluster import condition, until


def test_twenty_pods_at_once_fill_each_slot_and_the_rest_are_told_why(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, engines=20, replicas=2, enginesPerReplica=2)
    cluster.apply(cache)
    cluster.wait("--for=condition=Ready", "weightcache/smollm")
    with recording(cluster) as history:
        cluster.apply(deployment)
        first = serving(cluster, 4)
        cluster.wait("--for=jsonpath={.status.waitingEngines}=16", "weightcache/smollm")
        waiting = await_gate(cluster, "NoRoom")
        await_event(cluster, f"pod/{name_of(waiting)}", "raise spec.replicas or spec.enginesPerReplica")

        cluster.kubectl("delete", "pod", *map(name_of, first[:2]))
        serving(cluster, 4, other_than=first[:2])
        change(cluster, "weightcache/smollm", enginesPerReplica=1)  # it evicts nobody, and restarts no daemon
        cluster.wait("--for=jsonpath={.status.resolved.enginesPerReplica}=1", "weightcache/smollm")
    assert history.most(fullest_replica) == 2
    assert len(serving(cluster, 4)) == 4
    assert [loads(cluster, daemon) for daemon in cluster.pods(DAEMONS)] == [1, 1]


def test_a_replaced_engine_returns_to_the_warm_replica_though_a_cold_one_has_room(models, workers):
    cluster = models("baseline")
    write_models(cluster, workers[:1], ["a.safetensors"])  # so the other node's replica never loads
    cache, deployment = tiny_example(cluster, replicas=2, enginesPerReplica=1)
    cluster.apply(cache)
    cluster.wait("--for=jsonpath={.status.ready}=1/2", "weightcache/smollm")
    pod_spec(deployment)["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 5}}}
    cluster.apply(deployment)
    (first,) = serving(cluster)
    cluster.kubectl("delete", "pod", name_of(first), "--wait=false")
    (second,) = serving(cluster, other_than=[first])
    assert daemon_of(second) == daemon_of(first)
    await_event(cluster, f"pod/{name_of(second)}", "SlotFreeing")


def test_a_pods_own_node_constraints_choose_its_replica(models, system, workers):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, replicas=2)
    cluster.apply(cache)
    cluster.wait("--for=condition=Ready", "weightcache/smollm")

    def pod(name, operator, node):
        requirement = {"key": "kubernetes.io/hostname", "operator": operator, "values": node}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
        spec = copy.deepcopy(pod_spec(deployment)) | {"affinity": affinity}
        return bare_pod(name, spec, {"weightcache.io/cache": "smollm", "name": name})

    cluster.apply(
        pod("one", "In", workers[-1:]), pod("two", "NotIn", workers[:-1]), pod("none", "NotIn", workers)
    )
    assert [node_of(cluster.ready_pod(f"name={name}")) for name in ("one", "two")] == workers[-1:] * 2
    # A scout must be able to tell the pod's own choice of a node from ours.
    named = pod("named", "In", workers)
    named["spec"]["nodeSelector"] = {"kubernetes.io/hostname": workers[0]}
    cluster.apply(named)
    notes = (cluster.ready_pod(f"name={name}")["metadata"]["annotations"] for name in ("named", "one"))
    assert [each.get("weightcache.io/pinned-to") for each in notes] == [workers[0], None]
    held = await_gate(cluster, "NoMatchingReplica", "name=none")
    assert "its node affinity rules out node" in condition(held, GATE)["message"]

    system.kubectl("taint", "node", workers[0], "weightcache-test=yes:NoSchedule")
    try:
        cluster.apply(pod("later", "In", workers[:1]))
        await_gate(cluster, "NoMatchingReplica", "name=later")
    finally:
        system.kubectl("taint", "node", workers[0], "weightcache-test-")
    assert node_of(cluster.ready_pod("name=later")) == workers[0]


def test_scaling_down_takes_idle_replicas_first(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, replicas=3)
    cluster.apply(cache)
    cluster.wait("--for=condition=Ready", "weightcache/smollm")
    labels = {"weightcache.io/cache": "smollm", "app": "smollm"}
    cluster.apply(*(bare_pod(f"engine-{index}", pod_spec(deployment), labels) for index in range(3)))
    last = cluster.get("pod", "smollm-daemon-2")
    engines = serving(cluster, 3)
    (kept,) = (pod for pod in engines if daemon_of(pod) == uid_of(last))
    cluster.kubectl("delete", "pod", *(name_of(pod) for pod in engines if pod is not kept))

    cluster.kubectl("scale", "weightcache/smollm", "--replicas=1")
    until(lambda: len(cluster.get("pods", "-l", DAEMONS)["items"]) == 1, "two daemons to go")
    assert list(map(uid_of, cluster.pods(DAEMONS))) == [uid_of(last)]
    assert never_unready(cluster, kept)
    cluster.wait("--for=jsonpath={.status.replicas}=1", "weightcache/smollm")
    scale = cluster.get("weightcache/smollm", "--subresource=scale")["status"]
    assert list(map(uid_of, cluster.pods(scale["selector"]))) == [uid_of(last)]
