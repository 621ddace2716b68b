from dataclasses import replace

import pytest

from tests.support.snapshots import (
    GOING,
    INSTALLATION,
    NOW,
    OPEN,
    cache,
    conditions,
    engine,
    node,
    replica,
    snapshot,
)
from weightcache_operator.api.spec import Access
from weightcache_operator.decisions.actions import Create, Delete, EnsureKey, Guard, Retag, Unprotect, Wake
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.storage import decide_storage, unbound_volumes
from weightcache_operator.pods import gpus


def changes(seen):
    def named(action):
        body = getattr(action, "body", None)
        return (type(action), body["metadata"]["name"]) if body else action

    actions = [*decide_storage(seen, "/root", None), *decide_replicas(seen, INSTALLATION)]
    return [named(each) for each in actions if not isinstance(each, Wake | Guard)]


def test_a_new_cache_gets_a_volume_a_claim_and_its_pods():
    assert changes(replace(snapshot(cache(replicas=2)), socket_claim=None, volumes=())) == [
        (Create, "weightcache-cache-uid"),
        (Create, "llama-weightcache-sockets"),
        EnsureKey(cache(replicas=2)),
        (Create, "llama-daemon-0"),
        (Create, "llama-daemon-1"),
    ]


def test_a_replica_that_has_not_started_is_told_of_the_ready_ones_with_tables():
    owner = cache(replicas=6)
    pods = [
        replica(owner, 0, gpus=["GPU-1"], status={"podIP": "10.0.0.1"}),
        replica(owner, 1, gpus=["GPU-2"], status={"podIP": "fd00::2"}),
        replica(owner, 2, status={"podIP": "10.0.0.3"}),
        replica(owner, 3, "Tuning", gpus=["GPU-4"], status={"podIP": "10.0.0.4"}),
        replica(owner, 4, None),
    ]
    _, created, told = decide_replicas(snapshot(owner, pods), INSTALLATION)
    assert told == Retag(pods[4], {"weightcache.io/seed-from": "10.0.0.1:7480,[fd00::2]:7480"})
    assert created.body["metadata"]["annotations"].items() >= told.annotations.items()
    pods[4].body["metadata"]["annotations"] |= told.annotations
    assert changes(snapshot(cache(replicas=5), pods)) == []


def test_at_rest_nothing_changes():
    owner = cache()
    seen = snapshot(owner, [replica(owner)], [engine("a", "daemon-0", {"status": "True"})])
    assert list(decide_replicas(seen, INSTALLATION)) == [Guard(seen.replicas[0], True)]
    seen.replicas[0].body["metadata"]["labels"]["weightcache.io/guarded"] = "daemon-0"
    assert [*decide_replicas(seen, INSTALLATION), *decide_engines(seen, INSTALLATION)] == []
    assert list(decide_replicas(replace(seen, engines=()), INSTALLATION)) == [Guard(seen.replicas[0], False)]


def test_surplus_and_finished_pods_go_and_a_terminating_one_is_waited_for():
    owner = cache(replicas=2)
    pods = [replica(owner, 0, **GOING), replica(owner, 1, status={"phase": "Failed"})]
    assert changes(snapshot(owner, pods)) == [(Delete, "llama-daemon-1")]
    assert changes(snapshot(cache(), [replica(owner, 0), replica(owner, 2)])) == [(Delete, "llama-daemon-2")]


def test_a_deleted_caches_volume_goes_only_after_its_claim():
    seen = replace(snapshot(cache()), cache=None)
    assert changes(seen) == []
    assert changes(replace(seen, socket_claim=None)) == [(Delete, "weightcache-cache-uid")]


@pytest.mark.parametrize("phase", ["Pending", "Available", "Bound", "Released", "Failed"])
def test_of_a_namespace_that_cannot_be_read_only_a_bound_volume_stays(phase):
    volume = snapshot(cache()).volumes[0] | {"status": {"phase": phase}}
    assert [each.body for each in unbound_volumes([volume])] == [volume] * (phase != "Bound")


def test_an_earlier_caches_claim_is_waited_out_and_its_holders_are_named():
    seen = snapshot(cache(), engines=[engine("running-job", "gone", nodeName="node0")])
    seen.socket_claim["metadata"]["ownerReferences"][0]["uid"] = "earlier"
    assert changes(seen) == []
    degraded = conditions(seen)["Degraded"]
    assert (degraded.status, degraded.reason) == ("True", "ClaimInUse")
    assert "delete running-job" in conditions(seen)["Ready"].message


def test_a_deleted_claim_takes_its_replicas_with_it():
    seen = snapshot(cache(), [replica(cache())])
    seen.socket_claim["metadata"] |= GOING
    assert changes(seen) == [(Delete, "llama-daemon-0")]
    assert conditions(seen)["Ready"].status == "False"


def test_a_pod_that_its_kubelet_refused_is_reported_and_not_made_again_at_once():
    refused = {"phase": "Failed", "reason": "OutOfcpu", "message": "no room"}
    seen = snapshot(cache(), [replica(cache(), 0, None, status=refused, creationTimestamp=NOW.isoformat())])
    assert changes(seen) == []
    assert conditions(seen)["Degraded"].reason == "OutOfcpu"


def test_scaling_down_takes_the_idle_replica_and_scaling_up_fills_its_place():
    pods, engines = [replica(cache(), 0), replica(cache(), 1)], [engine("a", "daemon-1", OPEN)]
    assert changes(snapshot(cache(), pods, engines)) == [(Delete, "llama-daemon-0")]
    assert changes(snapshot(cache(), pods[1:], engines)) == []
    assert changes(snapshot(cache(replicas=2), pods[1:], engines))[-1] == (Create, "llama-daemon-0")


@pytest.mark.parametrize(("ready", "made"), [("True", []), ("Unknown", [(Create, "llama-daemon-1")])])
def test_a_terminating_pod_is_given_up_only_with_its_node(ready, made):
    seen = snapshot(cache(), [replica(cache(), **GOING)], nodes={"node0": node("node0", ready)})
    assert changes(seen)[1:] == made


@pytest.mark.parametrize(("phase", "released"), [("Succeeded", True), ("Running", False)])
def test_only_finished_pods_lose_their_hold_on_a_deleted_claim(phase, released):
    job = engine("job", "gone", nodeName="node0")
    job.body["status"] = {"phase": phase}
    seen = replace(snapshot(cache(), engines=[job]), cache=None)
    seen.socket_claim["metadata"] |= {**GOING, "finalizers": ["kubernetes.io/pvc-protection"]}
    assert changes(seen) == [Unprotect(seen.socket_claim)] * released


class TestClaims:
    owner = cache(gpus=1)

    def seen(self, claimed_for, *engines):
        claims = {"llama-gpus-0": gpus.claim(claimed_for, "llama-gpus-0", INSTALLATION.device_class)}
        return snapshot(self.owner, [], engines, access=Access.DRA, gpu_claims=claims)

    def made(self, seen):
        return [each for each in changes(seen) if not isinstance(each, EnsureKey)]

    def test_an_idle_one_is_used_again(self):
        assert self.made(self.seen(self.owner)) == [(Create, "llama-daemon-0")]

    def test_one_of_another_size_or_that_an_engine_still_holds_is_not(self):
        holder = engine("a", "gone", of=self.owner, claim="llama-gpus-0", nodeName="lost", going=True)
        expected = [(Delete, "llama-gpus-0"), (Create, "llama-gpus-1"), (Create, "llama-daemon-1")]
        assert self.made(self.seen(cache(gpus=2))) == self.made(self.seen(self.owner, holder)) == expected
