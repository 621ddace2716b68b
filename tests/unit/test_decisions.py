from dataclasses import replace

import pytest

from tests.support.snapshots import NOW, cache, engine, replica, snapshot
from weightcache_operator.decisions.actions import Bind, Create, Delete, EnsureToken, Evict, SetGate, SetPeers
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.replicas import Installation, decide_replicas
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.specs.wiring import Wiring

GOING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def changes(seen):
    actions = decide_replicas(seen, Installation("operator", "/root"))
    return [
        (type(each), each.body["metadata"]["name"]) if hasattr(each, "body") else each for each in actions
    ]


def conditions(seen):
    return {each.type: each for each in decide_status(seen, seen.cache, None).conditions}


def ended(**terminated):
    return {"containerStatuses": [{"name": "keeper", "lastState": {"terminated": terminated}}]}


class TestReplicas:
    def test_a_new_cache_gets_a_volume_a_claim_and_its_pods(self):
        assert changes(replace(snapshot(cache(replicas=2)), claim=None, volumes=())) == [
            (Create, "weightcache-cache-uid"),
            (Create, "llama-weightcache-sockets"),
            EnsureToken(cache(replicas=2)),
            (Create, "llama-daemon-0"),
            (Create, "llama-daemon-1"),
        ]

    def test_a_replica_that_has_not_started_is_told_of_the_ready_ones_with_tables(self):
        owner = cache(replicas=6)
        pods = [
            replica(owner, 0, gpus=["GPU-1"], status={"podIP": "10.0.0.1"}),
            replica(owner, 1, gpus=["GPU-2"], status={"podIP": "fd00::2"}),
            replica(owner, 2, status={"podIP": "10.0.0.3"}),
            replica(owner, 3, "Tuning", gpus=["GPU-4"], status={"podIP": "10.0.0.4"}),
            replica(owner, 4, None),
        ]
        _, created, told = decide_replicas(snapshot(owner, pods), Installation("operator", "/root"))
        assert told == SetPeers(pods[4], "10.0.0.1:7480,[fd00::2]:7480")
        assert created.body["metadata"]["annotations"]["weightcache.io/seed-from"] == told.peers
        pods[4].body["metadata"]["annotations"]["weightcache.io/seed-from"] = told.peers
        assert changes(snapshot(cache(replicas=5), pods)) == []

    def test_at_rest_nothing_changes(self):
        owner = cache()
        seen = snapshot(owner, [replica(owner)], [engine("a", "daemon-0", {"status": "True"})])
        assert changes(seen) == list(decide_engines(seen)) == []

    def test_surplus_and_finished_pods_go_and_a_terminating_one_is_waited_for(self):
        owner = cache(replicas=2)
        pods = [replica(owner, 0, **GOING), replica(owner, 1, status={"phase": "Failed"}), replica(owner, 2)]
        assert changes(snapshot(owner, pods)) == [(Delete, "llama-daemon-1"), (Delete, "llama-daemon-2")]

    def test_a_new_spec_takes_one_serving_replica_at_a_time(self):
        old, new = cache(replicas=2), cache(replicas=2, model="/new")
        assert changes(snapshot(new, [replica(old, 0), replica(old, 1)])) == [(Delete, "llama-daemon-0")]
        assert changes(snapshot(new, [replica(new, 0, "Filling"), replica(old, 1)])) == []
        assert changes(snapshot(new, [replica(new, 0), replica(old, 1)])) == [(Delete, "llama-daemon-1")]

    def test_a_new_spec_replaces_a_broken_replica_first(self):
        old, new = cache(replicas=2), cache(replicas=2, model="/new")
        assert changes(snapshot(new, [replica(old, 0), replica(old, 1, None)])) == [
            (Delete, "llama-daemon-1")
        ]

    def test_a_deleted_caches_volume_goes_only_after_its_claim(self):
        seen = replace(snapshot(cache()), cache=None)
        assert changes(seen) == []
        assert changes(replace(seen, claim=None)) == [(Delete, "weightcache-cache-uid")]

    def test_an_earlier_caches_claim_is_waited_out_and_its_holders_are_named(self):
        seen = snapshot(cache(), engines=[engine("finished-job", "gone", nodeName="node0")])
        seen.claim["metadata"]["ownerReferences"][0]["uid"] = "earlier"
        assert changes(seen) == []
        degraded = conditions(seen)["Degraded"]
        assert (degraded.status, degraded.reason) == ("True", "ClaimInUse")
        assert "delete finished-job" in degraded.message

    def test_a_deleted_claim_takes_its_replicas_with_it(self):
        seen = snapshot(cache(), [replica(cache())])
        seen.claim["metadata"] |= GOING
        assert changes(seen) == [(Delete, "llama-daemon-0")]
        assert conditions(seen)["Ready"].status == "False"

    def test_a_pod_that_its_kubelet_refused_is_reported_and_not_made_again_at_once(self):
        refused = {"phase": "Failed", "reason": "OutOfcpu", "message": "no room"}
        seen = snapshot(
            cache(), [replica(cache(), 0, None, status=refused, creationTimestamp=NOW.isoformat())]
        )
        assert changes(seen) == []
        assert conditions(seen)["Degraded"].reason == "OutOfcpu"


class TestEngines:
    def test_engines_go_to_ready_replicas_with_the_fewest(self):
        owner = cache(replicas=3)
        replicas = [replica(owner, 0, "Filling"), replica(owner, 1), replica(owner, 2)]
        engines = [engine("old", "daemon-1", {"status": "True"}), engine("a"), engine("b"), engine("c")]
        assert [bind.replica.index for bind in decide_engines(snapshot(owner, replicas, engines))] == [
            2,
            1,
            2,
        ]

    def test_a_node_selector_is_respected(self):
        owner = cache(replicas=2)
        engines = [engine(node, nodeSelector={"kubernetes.io/hostname": node}) for node in ("node1", "node7")]
        bind, held = decide_engines(snapshot(owner, [replica(owner, 0), replica(owner, 1)], engines))
        assert (bind.replica.index, held.verdict.reason) == (1, "NoMatchingReplica")

    @pytest.mark.parametrize(("gpus", "action"), [([], SetGate), (["GPU-1"], Bind)])
    def test_a_gpu_engine_is_bound_once_the_gpu_is_known(self, gpus, action):
        owner = cache(gpus=1)
        seen = snapshot(owner, [replica(owner, 0, "Loading", gpus)], [engine("a", wiring=Wiring.GPU)])
        assert list(map(type, decide_engines(seen))) == [action]

    def test_no_engine_is_bound_to_an_outdated_replica(self):
        (held,) = decide_engines(snapshot(cache(model="/new"), [replica(cache())], [engine("a")]))
        assert held.verdict.reason == "NoReplica"

    @pytest.mark.parametrize(("owned", "action"), [(True, Delete), (False, SetGate)])
    def test_a_wrong_guess_deletes_only_a_pod_that_will_be_made_again(self, owned, action):
        seen = snapshot(cache(), [replica(cache())], [engine("a", wiring=Wiring.GPU, owned=owned)])
        assert list(map(type, decide_engines(seen))) == [action]

    @pytest.mark.parametrize(
        "stage",
        [None, "Starting", "Loading", "Filling", "Tuning", "Warming", "Releasing", "Draining", "Ready"],
    )
    def test_the_gate_opens_only_when_ready_and_then_stays_open(self, stage):
        owner = cache()
        engines = [engine("new", "daemon-0"), engine("serving", "daemon-0", {"status": "True"})]
        (gate,) = decide_engines(snapshot(owner, [replica(owner, 0, stage)], engines))
        assert (gate.engine.name, gate.verdict.holds) == ("new", stage == "Ready")

    def test_a_gate_that_already_says_why_is_not_written_again(self):
        (held,) = decide_engines(snapshot(None, engines=[engine("a")]))
        gate = {"status": "False", "reason": held.verdict.reason, "message": held.verdict.message}
        assert list(decide_engines(snapshot(None, engines=[engine("a", gate=gate)]))) == []

    @pytest.mark.parametrize("metadata", [GOING, {"uid": "a-successor"}])
    def test_engines_leave_with_their_daemon_pod(self, metadata):
        seen = snapshot(
            cache(), [replica(cache(), **metadata)], [engine("a", "daemon-0", {"status": "True"})]
        )
        assert list(map(type, decide_engines(seen))) == [Evict]


class TestStatus:
    def test_ready_needs_every_replica(self):
        owner = cache(replicas=2)
        seen = snapshot(owner, [replica(owner, 0), replica(owner, 1, "Filling")])
        status = decide_status(seen, owner, None)
        assert (status.ready, status.size, status.observed_generation) == ("1/2", "1.0GiB", 3)
        assert {kind: (each.status, each.reason) for kind, each in conditions(seen).items()} == {
            "Scheduled": ("True", "Scheduled"),
            "WeightsLoaded": ("False", "Filling"),
            "Autotuned": ("False", "Filling"),
            "WorkspaceReleased": ("False", "Filling"),
            "Ready": ("False", "Filling"),
            "Degraded": ("True", "Filling"),
        }

    def test_an_old_spec_or_no_replicas_is_not_ready(self):
        assert conditions(snapshot(cache(model="/new"), [replica(cache())]))["Ready"].status == "False"
        assert conditions(snapshot(cache(replicas=0)))["Ready"].reason == "ScaledToZero"

    @pytest.mark.parametrize(
        ("status", "reason", "text"),
        [
            (ended(exitCode=1, message="weightcache: InvalidModel: a is cut"), "InvalidModel", "a is cut"),
            (ended(exitCode=1, message="Traceback\nImportError: grpc\n"), "Crashed", "ImportError: grpc"),
            (ended(exitCode=137, reason="OOMKilled"), "OutOfMemory", "status 137"),
            ({"containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]}, "ErrImagePull", ""),
        ],
    )
    def test_a_failure_is_shown_through_retries_and_cleared_by_success(self, status, reason, text):
        for stage in (None, "Loading"):
            found = conditions(snapshot(cache(), [replica(cache(), 0, stage, status=status)]))
            assert (found["Ready"].reason, found["Degraded"].status) == (reason, "True")
            assert text in found["Ready"].message
        assert conditions(snapshot(cache(), [replica(cache(), status=status)]))["Degraded"].status == "False"

    @pytest.mark.parametrize("stage", ["Failed", "Stale"])
    def test_a_keepers_own_failure_degrades_before_the_kubelet_reports_it(self, stage):
        found = conditions(snapshot(cache(), [replica(cache(), 0, stage)]))
        assert (found["Ready"].reason, found["Degraded"].status) == ("InvalidModel", "True")

    def test_a_transition_time_moves_only_on_a_flip(self):
        first = snapshot(cache(), [replica(cache(), 0, "Loading")])
        loading = decide_status(first, first.cache, None)
        later = replace(
            first, taken=NOW.replace(hour=13), cache=first.cache.model_copy(update={"status": loading})
        )
        assert decide_status(later, later.cache, None) == loading
        found = conditions(replace(later, replicas=(replica(cache()),)))
        assert found["Scheduled"].last_transition_time == "2026-01-01T12:00:00Z"
        assert found["Ready"].last_transition_time == "2026-01-01T13:00:00Z"
