"""The controller's decisions for vLLM and SGLang, on one node and on several."""

from dataclasses import replace

import pytest

from tests.support.snapshots import (
    EARLIER,
    GOING,
    INSTALLATION,
    NOW,
    SERVING,
    bind,
    cache,
    conditions,
    engine_body,
    extra,
    keeper_status,
    later,
    of_kind,
    own,
    replica,
    snapshot,
    steps,
    unplaced,
    wire,
    wiring_of,
)
from weightcache.protocol.status import SEE_READY
from weightcache_operator.admission.admit import group_claim
from weightcache_operator.api.spec import Access
from weightcache_operator.controller.keepers import updated_report
from weightcache_operator.decisions.actions import (
    Bind,
    Create,
    Delete,
    Ensure,
    Remake,
    Resize,
    Restart,
    SetGate,
)
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import EnginePod, KeeperReport, Replica
from weightcache_operator.pods.daemon import Following, daemon_pod

LWS = "leaderworkerset.sigs.k8s.io"


def vllm(name="vllm", image="engine", args=(), **spec):
    return cache(engine={"name": name, "image": image, "args": [*args]}, **{"gpus": 1, **spec})


def client(name, of, bound_to=None, holds=(), group=None, rank=0, words=()):
    own(body := engine_body(name), f"web-{name}")
    model, _, revision = of.spec.model.removeprefix("hf://").partition("@")
    command = [of.spec.engine.name, "serve", model, f"--revision={revision or 'main'}", *words]
    body["spec"]["containers"][0] |= {"image": of.spec.engine.image, "command": command}
    if group:
        body["metadata"]["labels"] |= {f"{LWS}/group-key": group, f"{LWS}/worker-index": str(rank)}
    wire(body, of)
    if bound_to:
        bind(body, bound_to, holds)
    return EnginePod(body)


def ended(engine, message="weightcache: CacheMiss: model: wanted org/next"):
    state = {"terminated": {"exitCode": 1, "message": message}}
    engine.body["status"]["containerStatuses"] = [{"name": "engine", "state": state}]
    return engine


def leader(of, index=0, stage="Ready"):
    return replica(of, index, stage, [f"GPU-{index}"], {"podIP": f"10.0.0.{index}"})


def follower(of, first, stage="Ready", **metadata):
    body = daemon_pod(of, first.index, wiring_of(of), "operator", NOW, "", Following(1, first.body))
    body["metadata"] |= {"uid": f"{first.uid}-1", "creationTimestamp": EARLIER, **metadata}
    body["spec"]["nodeName"] = f"{first.node}-1"
    return Replica(body, updated_report(KeeperReport(), keeper_status(stage, [f"GPU-{first.index}-1"])))


def named(kind, seen):
    return [each.body["metadata"]["name"] for each in of_kind(kind, seen)]


@pytest.mark.parametrize(("holds", "reason"), [((), "EngineStarting"), (["ContainersReady"], "Ready")])
def test_the_gate_waits_for_the_engines_own_warm_up(holds, reason):
    (gate,) = of_kind(SetGate, snapshot(vllm(), [leader(vllm())], [client("a", vllm(), "daemon-0", holds)]))
    assert (gate.verdict.holds, gate.verdict.reason) == (reason == "Ready", reason)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"model": "hf://org/next"}, "you to update or restart Deployment web"),
        ({"model": "hf://org/llama@v2"}, "you to update or restart"),
        ({"image": "engine:2"}, "you to update or restart"),
        ({"args": ["--dtype=half"]}, "you to update or restart"),
        ({"gpus": 2}, "you to update or restart"),
        ({"name": "sglang"}, "you to update or restart"),
        ({"nodes": 2}, "a LeaderWorkerSet to take the place of a"),
    ],
)
def test_a_new_spec_restarts_no_engine_that_might_miss_it_and_its_replacement_has_the_old_replica(
    change, why
):
    old, new = vllm(), vllm(**change)
    serving = client("a", old, "daemon-0", SERVING)
    seen = snapshot(new, [leader(old), extra(leader(new, 1))], [serving])
    assert of_kind(Restart | Delete, seen) == []
    assert why in conditions(seen)["UpToDate"].message
    if "name" not in change:  # or the webhook would refuse it
        assert (Bind, "a", 0) in steps(later(seen, engines=[client("a", old)]))
    assert (Bind, "b", 1) in steps(later(seen, engines=[serving, client("b", new, group="g")]))


def test_a_change_that_no_engine_could_repeat_restarts_the_workload():
    old, new = vllm(), vllm(autotune="Off")
    seen = snapshot(new, [leader(old), extra(leader(new, 1))], [client("a", old, "daemon-0", SERVING)])
    assert [str(each.workload) for each in of_kind(Restart, seen)] == ["Deployment web"]


def test_a_pod_that_came_before_the_caches_change_and_missed_frees_the_only_gpu():
    old, new = vllm(), vllm(model="hf://org/next")
    early = ended(client("b", new, "daemon-0"))
    assert of_kind(Remake, snapshot(old, [leader(old)], [early])) == []
    seen = snapshot(new, [leader(old), unplaced(extra(leader(new, 1)))], [early])
    assert [each.engine for each in of_kind(Remake, seen)] == [early]
    assert named(Delete, later(seen, engines=[client("b", new)])) == ["llama-daemon-0"]


def test_a_typo_in_the_cache_leaves_a_new_pod_that_has_only_crashed():
    old, typo = vllm(), vllm(model="hf://org/typo")
    crashed = ended(client("b", old, "daemon-0"), "MemoryError")
    assert steps(snapshot(typo, [leader(old), extra(leader(typo, 1, "Failed"))], [crashed])) == []


def test_a_pod_that_has_missed_gives_its_slot_to_the_pod_that_replaces_it():
    old, new = vllm(), vllm(model="hf://org/next")
    engines = [ended(client("a", old, "daemon-0")), client("b", new)]
    assert steps(snapshot(new, [leader(new)], engines)) == [(Bind, "b", 0)]


def test_a_template_that_has_served_and_now_misses_its_old_replica_is_restarted():
    """As when a ConfigMap names the model."""
    old, new = vllm(), vllm(model="hf://org/next")
    seen = snapshot(new, [leader(old), extra(leader(new, 1))], [client("a", old, "daemon-0", SERVING)])
    assert steps(later(seen, engines=[ended(client("a", old, "daemon-0"))])) == [(Restart, "web")]


def test_a_pod_that_has_missed_its_own_sidecar_is_made_again_once_the_cache_is_mended():
    right, wrong = (vllm(placement="Sidecar", gpus=0, model=f"hf://org/{at}") for at in ("llama", "typo"))
    engine = ended(client("a", wrong, "a"))
    engine.body["metadata"]["annotations"]["weightcache.io/daemon-uid"] = engine.uid
    sidecar = Replica(engine.body, updated_report(KeeperReport(), keeper_status("Ready")))
    assert of_kind(Remake, snapshot(wrong, [sidecar], [engine])) == []
    assert steps(snapshot(right, [sidecar], [engine])) == [(Remake, "a")]


def test_a_pod_of_a_new_image_that_came_before_the_caches_change_is_made_again_for_the_new_replica():
    old, new = vllm(enginesPerReplica=2), vllm(image="engine:2", enginesPerReplica=2)
    engines = [client("a", old, "daemon-0", SERVING), client("b", new, "daemon-0")]
    assert steps(snapshot(new, [leader(old), extra(leader(new, 1, "Loading"))], engines)) == []
    assert steps(snapshot(new, [leader(old), extra(leader(new, 1))], engines)) == [(Remake, "b")]


@pytest.mark.parametrize(
    ("shares", "gpus", "fits"),
    [((0.5, 0.5), 1, True), ((0.9, 0.2), 1, False), ((0.4, "$X"), 1, False), ((), 1, False), ((), 0, True)],
)
def test_vllm_starts_beside_its_predecessor_only_where_both_fit_and_otherwise_gets_a_replica(
    shares, gpus, fits
):
    owner = vllm(gpus=gpus)
    first, second = ([f"--gpu-memory-utilization={each}"] for each in shares) if shares else ((), ())
    engines = [client("a", owner, "daemon-0", SERVING, words=first), client("b", owner, words=second)]
    expected = (Bind, "b", 0) if fits else (Create, "llama-daemon-1")
    assert steps(snapshot(owner, [leader(owner)], engines)) == [expected]


class TestGroups:
    owner = vllm(nodes=2)

    def test_a_deployment_cannot_use_it(self):
        seen = snapshot(self.owner, [leader(self.owner)], [client("a", self.owner)])
        (gate,) = of_kind(SetGate, seen)
        assert gate.verdict.reason == "NoMatchingReplica"
        assert "use a LeaderWorkerSet" in gate.verdict.message

    def test_a_follower_comes_once_its_leader_has_an_address(self):
        assert named(Create, snapshot(self.owner, [replica(self.owner, 0, None)])) == []
        (made,) = of_kind(Create, snapshot(self.owner, [leader(self.owner, stage="Gathering")]))
        assert made.body["metadata"]["name"] == "llama-daemon-0-node-1"
        (keeper,) = made.body["spec"]["containers"]
        assert keeper["args"][:3] == ["--nodes=2", "--node-rank=1", "--leader=10.0.0.0:7480"]

    def test_a_policy_that_keeps_other_pods_from_the_engines_ports_comes_before_the_follower(self):
        first = leader(self.owner, stage="Gathering")
        seen = snapshot(self.owner, [first])
        policy, made = (each.body for each in of_kind(Ensure | Create, seen))
        members, keepers = policy["spec"]["ingress"]
        selector = policy["spec"]["podSelector"]
        assert members == {"from": [{"podSelector": selector}]}
        assert [each["port"] for each in keepers["ports"]] == [7480, 7481, 7482]
        pods = first.body, made, leader(self.owner, 1).body, client("engine", self.owner).body
        selected = [selector["matchLabels"].items() <= each["metadata"]["labels"].items() for each in pods]
        assert selected == [True, True, False, False]
        without = decide_replicas(seen, replace(INSTALLATION, network_policies=False))
        assert [type(at) for at in without if isinstance(at, Ensure | Create)] == [Create]

    def test_a_leader_with_no_key_is_replaced_only_once_it_lacks_a_follower(self):
        first = leader(self.owner)
        (keeper,) = first.body["spec"]["containers"]
        keeper["env"] = [each for each in keeper["env"] if each["name"] != "WEIGHTCACHE_TLS_PEM"]
        assert steps(snapshot(self.owner, [first, follower(self.owner, first)])) == []
        assert steps(snapshot(self.owner, [first])) == [(Delete, "llama-daemon-0")]

    def test_the_next_group_starts_once_the_last_has_its_nodes(self):
        owner = vllm(nodes=2, replicas=3)
        first = leader(owner)
        assert named(Create, snapshot(owner)) == ["llama-daemon-0"]
        assert named(Create, snapshot(owner, [first])) == ["llama-daemon-0-node-1"]
        assert named(Create, snapshot(owner, [first, follower(owner, first)])) == ["llama-daemon-1"]

    def test_a_groups_pods_guess_one_replicas_claims(self):
        owner, guesses = vllm(nodes=2, replicas=8), set()
        for name in "abcdefgh":
            worker = {
                "labels": {"apps.kubernetes.io/pod-index": "1"},
                "annotations": {f"{LWS}/leader-name": name},
            }
            first = group_claim("llama", owner, {"metadata": {"name": name, "labels": {}}})
            assert group_claim("llama", owner, {"metadata": worker}) == f"{first}-node-1"
            guesses.add(first)
        assert len(guesses) > 1

    def test_with_dra_each_node_has_a_claim(self):
        made = named(Create, snapshot(self.owner, access=Access.DRA))
        assert made == ["llama-gpus-0", "llama-gpus-0-node-1", "llama-daemon-0"]

    def test_a_whole_group_is_one_replica_at_rest(self):
        first = leader(self.owner)
        seen = snapshot(self.owner, [first, follower(self.owner, first)])
        assert of_kind(Create | Delete, seen) == []
        assert conditions(seen)["Ready"].status == "True"

    def test_a_followers_failure_is_the_caches_reason(self):
        first = leader(self.owner, stage="Gathering")
        seen = snapshot(self.owner, [first, follower(self.owner, first, "Failed")])
        assert conditions(seen)["Ready"].reason == "InvalidModel"

    def test_a_follower_that_the_api_server_refuses_is_the_caches_reason(self):
        seen = snapshot(self.owner, [leader(self.owner, stage="Gathering")])
        assert conditions(seen)["Ready"].reason == "Gathering"
        found = {each.type: each for each in decide_status(seen, self.owner, "exceeded quota").conditions}
        for kind, status in {"Scheduled": "False", "Ready": "False", "Degraded": "True"}.items():
            assert (found[kind].status, found[kind].reason) == (status, "CreateRefused")
            assert found[kind].message == ("exceeded quota" if kind == "Ready" else SEE_READY)

    def test_a_follower_requests_memory_for_the_weights_that_it_may_park(self):
        owner = vllm(nodes=2, residency={"parking": True})
        (first := leader(owner)).keeper.host_bytes = 1 << 30
        (made,) = of_kind(Create, snapshot(owner, [first]))
        assert made.body["spec"]["containers"][0]["resources"]["requests"]["memory"] == "4352Mi"
        first.body["spec"]["containers"][0]["resources"]["requests"]["memory"] = "8Gi"
        (second := follower(owner, first)).keeper.host_bytes = 2 << 30
        seen = snapshot(owner, [first, second])
        assert of_kind(Resize, seen) == [Resize(second, "keeper", "5376Mi")]
        assert conditions(seen)["MemoryReserved"].reason == "Resizing"

    def test_the_end_of_either_ends_the_other(self):
        first = leader(self.owner)
        going, second = follower(self.owner, first, **GOING), follower(self.owner, first)
        assert named(Delete, snapshot(self.owner, [first, going])) == [first.name]
        assert named(Delete, snapshot(self.owner, [second])) == [second.name]
        first.body["status"]["podIP"] = "10.0.9.9"
        assert named(Delete, snapshot(self.owner, [first, second])) == [second.name]

    def test_a_follower_that_lacks_a_gpu_gets_those_of_an_idle_replica(self):
        new = vllm(nodes=2, autotune="Off")
        old, first = leader(self.owner), extra(leader(new, 1, "Gathering"))
        seen = snapshot(new, [old, follower(self.owner, old), first, unplaced(follower(new, first))])
        assert named(Delete, later(seen, 11)) == [old.name]

    def test_with_no_gpus_a_worker_waits_for_none(self):
        owner = vllm(nodes=2, gpus=0)
        first = leader(owner)
        second = follower(owner, first)
        second.keeper.config.ClearField("gpus")
        engines = [client("worker", owner, group="g", rank=1), client("first", owner, "daemon-0", group="g")]
        assert [each.replica for each in of_kind(Bind, snapshot(owner, [first, second], engines))] == [second]

    def test_a_worker_follows_its_own_leader(self):
        owner = vllm(nodes=2, replicas=2)
        leaders = [leader(owner, index) for index in (0, 1)]
        seen = snapshot(owner, [*leaders, *(follower(owner, each) for each in leaders)])
        worker = client("worker", owner, group="g", rank=1)
        (gate,) = of_kind(SetGate, replace(seen, engines=(worker,)))
        assert gate.verdict.reason == "NoReplica"
        (bound,) = of_kind(
            Bind, replace(seen, engines=(worker, client("first", owner, "daemon-1", group="g")))
        )
        assert bound.replica.name == "llama-daemon-1-node-1"
        (gate,) = of_kind(SetGate, replace(seen, engines=(client("extra", owner, group="g", rank=2),)))
        assert gate.verdict.reason == "NoMatchingReplica"
