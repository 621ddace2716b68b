"""Changes of spec, and the ways in which a daemon pod can end."""

import json

from tests.e2e.history import ready_engines, recording, with_role
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    attached_weights,
    await_cause,
    await_pod,
    await_reason,
    await_row,
    budget,
    change,
    daemon_of,
    name_of,
    never_unready,
    node_of,
    pod_spec,
    serving,
    tiny_example,
    uid_of,
    weights_of,
    write_models,
)
from tests.e2e.pairs import answering_example, no_failed_request
from tools.sandbox.cluster import until


def orphans(pods):
    """Running engines whose daemon pod has ended."""
    daemons = {
        uid_of(pod) for pod in with_role(pods, "daemon") if pod["status"]["phase"] in ("Pending", "Running")
    }
    running = (pod for pod in with_role(pods, "engine") if pod["status"]["phase"] == "Running")
    return sum(daemon_of(pod) not in daemons for pod in running)


def test_a_new_spec_is_proved_before_the_workload_moves_to_it_and_a_typo_stops_nothing(models):
    cluster = models("restricted", "a.safetensors", "b.safetensors")
    cluster.apply(*answering_example(cluster, engines=2, replicas=2, enginesPerReplica=1))
    first, daemons = serving(cluster, 2), set(map(uid_of, cluster.pods(DAEMONS)))

    for labels in ({"team": "a"}, {"team": None, "cost": "b"}):
        change(cluster, "weightcache/smollm", podTemplate={"labels": labels})
        wanted = f"{DAEMONS},{'team=a' if labels['team'] else 'cost=b,!team'}"
        until(lambda at=wanted: set(map(uid_of, cluster.pods(at))) == daemons, "the labels")

    with no_failed_request(cluster), recording(cluster) as history:
        change(cluster, "weightcache/smollm", podTemplate={"volumes": [{"name": "typo", "emptyDirr": {}}]})
        cause = await_cause(cluster, "smollm", "Degraded", "CreateRefused")
        assert 'unknown field "spec.volumes[0].emptyDirr"' in cause
        change(cluster, "weightcache/smollm", podTemplate=None, model="pvc://models/missing.safetensors")
        await_reason(cluster, "smollm", "Degraded", "ModelNotFound")
        assert all(never_unready(cluster, pod) for pod in first)
    assert history.least(ready_engines) == 2

    cluster.kubectl("delete", "pod", name_of(first[0]))
    first = serving(cluster, 2, other_than=first[:1])
    assert set(map(daemon_of, first)) == daemons

    with no_failed_request(cluster), recording(cluster) as history:
        change(cluster, "weightcache/smollm", model="pvc://models/b.safetensors")
        second = serving(cluster, 2, other_than=first)
        await_row(cluster, "2/2", "2/2", "Ready")
    assert (history.least(ready_engines), history.most(orphans)) == (2, 0)
    assert [attached_weights(cluster, pod) for pod in second] == [weights_of("b.safetensors")] * 2
    assert cluster.kubectl("events", "--for=deployment/smollm").count("Restarted") == 1


def test_with_a_second_cache_one_replica_changes_its_model_and_never_stops(models):
    cluster = models("restricted", "a.safetensors", "b.safetensors")
    cluster.apply(*tiny_example(cluster))
    (first,) = serving(cluster)
    successor, _ = tiny_example(cluster, model="pvc://models/b.safetensors")
    successor["metadata"]["name"] = "next"
    with recording(cluster) as history:
        cluster.apply(successor)
        await_reason(cluster, "next", "Ready", "Ready")
        labelled = {"metadata": {"labels": {"weightcache.io/cache": "next"}}}
        change(cluster, "deployment/smollm", template=labelled)
        (second,) = serving(cluster, other_than=[first])
        cluster.kubectl("delete", "weightcache", "smollm", "--cascade=foreground")
    assert history.least(ready_engines) == 1
    assert never_unready(cluster, second)
    assert attached_weights(cluster, second) == weights_of("b.safetensors")


def test_a_deleted_daemon_holds_on_while_a_budget_keeps_its_engine(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster)
    pod_spec(deployment)["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 5}}}
    cluster.apply(cache, deployment, budget(minAvailable=1))
    (first,) = serving(cluster)
    with recording(cluster) as history:
        cluster.kubectl("delete", "pod", "smollm-daemon-0", "--wait=false")
        cluster.wait("--for=jsonpath={.status.replicaStatuses[0].stage}=Draining", "weightcache/smollm")
        status = cluster.execute(
            "smollm-daemon-0", "sh", "-c", "python3 -m weightcache_daemon status --json || true"
        )
        assert json.loads(status)["leases"] == 0  # so only the operator's hold keeps it
        assert never_unready(cluster, first)
        cluster.kubectl("delete", "poddisruptionbudget", "smollm")
        serving(cluster, other_than=[first])
    assert history.most(orphans) == 0


def test_no_budget_keeps_an_engine_once_its_daemon_is_forced_out_or_evicted_by_the_kubelet(models):
    cluster = models("restricted", "a.safetensors")
    limits = {"resources": {"limits": {"ephemeral-storage": "500Mi"}}}
    cluster.apply(*tiny_example(cluster, podTemplate=limits), budget(minAvailable=1))
    (first,) = serving(cluster)
    cluster.kubectl("delete", "pod", "smollm-daemon-0", "--force")
    (second,) = serving(cluster, other_than=[first])
    # An engine that outlived its daemon could not have reached the successor's weights.
    folders = {pod["metadata"]["annotations"]["weightcache.io/replica"] for pod in (first, second)}
    assert len(folders) == 2

    cluster.execute("smollm-daemon-0", "sh", "-c", "fallocate -l 600M $HOME/ballast")
    serving(cluster, other_than=[second])
    told = cluster.kubectl("events")
    assert "ephemeral local storage usage exceeds" in told
    assert told.count("deleted: its daemon pod has gone") == 2


def test_a_crash_looping_daemon_is_reported_and_its_engine_stays_ready(models):
    cluster = models("baseline", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    (engine,) = serving(cluster)
    write_models(cluster, [node_of(engine)], ["a.safetensors"], size=3)
    cluster.execute("smollm-daemon-0", "sh", "-c", "kill -TERM 1; kill -INT 1")
    await_pod(cluster, DAEMONS, lambda pod: pod["status"]["containerStatuses"][0]["restartCount"] >= 2)
    assert await_reason(cluster, "smollm", "Degraded", "InvalidModel")["status"] == "True"
    write_models(cluster, [node_of(engine)], ["a.safetensors"])
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert never_unready(cluster, engine)
    assert len(cluster.pods(ENGINES)) == 1
