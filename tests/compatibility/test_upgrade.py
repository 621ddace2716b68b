"""Today's operator, on the pods that 0.1.0 made for vLLM. No new engine can attach to those daemons."""

import pytest

from tests.support import snapshots
from tests.support.snapshots import (
    GOING,
    SERVING,
    bind,
    cache,
    conditions,
    engine_body,
    replica,
    snapshot,
    wire,
)
from weightcache_operator.decisions.actions import Bind, Create, Delete, Evict, Remake
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.wiring import Wiring

# What 0.1.0 wrote on an engine pod.
OLD_WIRING = {
    "vllm": "DevicePlugin, vllm, uid 65532",
    "vllm-plugin": "DevicePlugin, vllm-plugin",
    "sglang": "DevicePlugin, sglang, uid 65532",
}
every_engine = pytest.mark.parametrize("name", OLD_WIRING)


def owner(name, **spec):
    return cache(engine={"name": name, "image": "engine"}, gpus=1, **spec)


def new_daemon(of, index=0, **metadata):
    return replica(of, index, gpus=[f"GPU-{index}"], status={"podIP": f"10.0.0.{index}"}, **metadata)


def old_daemon(of, index=0, **metadata):
    made = new_daemon(of, index, **metadata)
    del made.body["metadata"]["annotations"]["weightcache.io/engine"]
    return made


def new_engine(of, name="new", serves_on=None, is_bare=False):
    body = engine_body(name)
    body["spec"]["containers"][0] |= {
        "image": "engine",
        "command": [of.spec.dialect.name, "serve", "org/llama"],
    }
    wire(body, of)
    if not is_bare:
        body["metadata"]["ownerReferences"] = [
            {"kind": "ReplicaSet", "name": "a", "uid": "a", "controller": True}
        ]
    if serves_on:
        bind(body, serves_on, SERVING)
    return EnginePod(body)


def old_engine(of, name="old", serves_on="daemon-0", **more):
    made, engine = new_engine(of, name, serves_on, **more), of.spec.engine.name
    annotations = {"weightcache.io/wiring": OLD_WIRING[engine], "weightcache.io/engine": engine}
    made.body["metadata"]["annotations"] |= annotations
    return made


def steps(of, replicas, engines):
    return [each[:2] for each in snapshots.steps(snapshot(of, replicas, engines))]


@every_engine
def test_the_upgrade_itself_touches_no_serving_pod_and_the_cache_stays_ready(name):
    of = owner(name)
    assert steps(of, [old_daemon(of)], [old_engine(of)]) == []
    found = conditions(snapshot(of, [old_daemon(of)], [old_engine(of)]))
    assert (found["Ready"].status, found["Degraded"].status) == ("True", "False")


@every_engine
def test_a_new_pod_is_never_bound_to_an_old_daemon_but_gets_a_new_one(name):
    of = owner(name, enginesPerReplica=2)
    old, new = old_engine(of), new_engine(of)
    assert steps(of, [old_daemon(of)], [old, new]) == [(Create, "llama-daemon-1")]
    assert steps(of, [old_daemon(of, **GOING)], [old, new]) == [(Evict, "old")]
    assert steps(of, [], [new]) == [(Create, "llama-daemon-0")]
    added = snapshots.extra(new_daemon(of, 1))
    assert steps(of, [old_daemon(of), added], [old, new]) == [(Bind, "new")]
    bound = new_engine(of, serves_on="daemon-1")
    assert steps(of, [old_daemon(of), added], [old, bound]) == []
    assert steps(of, [old_daemon(of), added], [bound]) == [(Delete, "llama-daemon-0")]


@every_engine
def test_an_old_daemon_with_no_engine_is_replaced_before_a_pod_has_to_wait(name):
    of = owner(name, replicas=2)
    found = steps(of, [old_daemon(of), old_daemon(of, 1)], [old_engine(of)])
    assert found == [(Delete, "llama-daemon-1"), (Create, "llama-daemon-2")]


@every_engine
@pytest.mark.parametrize(("is_bare", "expected"), [(False, [(Remake, "waiting")]), (True, [])])
def test_a_waiting_pod_with_the_old_packages_is_not_bound_and_costs_no_daemon(name, is_bare, expected):
    of = owner(name, enginesPerReplica=2)
    waiting = old_engine(of, "waiting", None, is_bare=is_bare)
    assert steps(of, [old_daemon(of)], [old_engine(of), waiting]) == expected
    assert steps(of, [new_daemon(of)], [waiting]) == expected


def test_the_webhook_does_not_follow_an_old_daemon_that_fell_back_to_ipc():
    """Or the controller would have each new pod made again, for ever."""
    of = owner("vllm")
    daemon = old_daemon(of)
    daemon.keeper.config.transport = "ipc"
    seen = snapshot(of, [daemon], [old_engine(of)])
    said = decide_status(seen, of, None).resolved.transport
    assert (said, Wiring.of(of.spec, seen.access)) == ("ipc", seen.wiring(of.spec))


@every_engine
def test_an_old_pod_with_its_own_keeper_stays_beside_new_ones(name):
    of = owner(name, placement="Sidecar")
    old = old_engine(of, serves_on="old")
    seen = snapshot(of, [Replica(old.body, new_daemon(owner(name)).report)], [old, new_engine(of)])
    assert [each.name for each in seen.current_replicas] == ["old"]
