import pytest

from tests.support.snapshots import (
    GOING,
    INSTALLATION,
    OPEN,
    cache,
    engine,
    keeper_status,
    node,
    replica,
    snapshot,
)
from weightcache_operator.api.spec import Access
from weightcache_operator.controller.keepers import updated_report
from weightcache_operator.decisions.actions import (
    Bind,
    Delete,
    Evict,
    Remake,
    SetGate,
    Wake,
)
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import KeeperReport, Replica


def decided(seen):
    return [each for each in decide_engines(seen, INSTALLATION) if not isinstance(each, Wake)]


def outcomes(seen):
    """What happens to each engine that something happens to, with its last action counting."""

    def outcome(action):
        if isinstance(action, SetGate):
            return action.verdict.reason
        return action.replica.index if isinstance(action, Bind) else type(action)

    return {each.engine.name: outcome(each) for each in decided(seen)}


def test_engines_go_to_ready_replicas_with_the_fewest():
    owner = cache(replicas=3)
    replicas = [replica(owner, 0, "Filling"), replica(owner, 1), replica(owner, 2)]
    engines = [engine("old", "daemon-1", {"status": "True"}), engine("a"), engine("b"), engine("c")]
    assert [bind.replica.index for bind in decided(snapshot(owner, replicas, engines))] == [
        2,
        1,
        2,
    ]


def test_a_node_selector_is_respected():
    owner = cache(replicas=2)
    engines = [engine(node, nodeSelector={"kubernetes.io/hostname": node}) for node in ("node1", "node7")]
    bind, held = decided(snapshot(owner, [replica(owner, 0), replica(owner, 1)], engines))
    assert (bind.replica.index, held.verdict.reason) == (1, "NoMatchingReplica")


@pytest.mark.parametrize(("gpus", "action"), [([], SetGate), (["GPU-1"], Bind)])
def test_a_gpu_engine_is_bound_once_the_gpu_is_known(gpus, action):
    owner = cache(gpus=1)
    seen = snapshot(owner, [replica(owner, 0, "Loading", gpus)], [engine("a", of=owner)])
    assert list(map(type, decided(seen))) == [action]


def test_no_engine_is_bound_to_an_outdated_replica():
    (held,) = decided(snapshot(cache(model="/new"), [replica(cache())], [engine("a")]))
    assert held.verdict.reason == "NoReplica"


@pytest.mark.parametrize(("owner", "action"), [("web-1", Remake), (None, SetGate)])
def test_a_wrong_guess_deletes_only_a_pod_that_will_be_made_again(owner, action):
    seen = snapshot(cache(), [replica(cache())], [engine("a", of=cache(gpus=1), owner=owner)])
    assert list(map(type, decided(seen))) == [action]


@pytest.mark.parametrize(
    "stage",
    [None, "Starting", "Loading", "Filling", "Tuning", "Warming", "Releasing", "Draining", "Ready"],
)
def test_the_gate_opens_only_when_ready_and_then_stays_open(stage):
    owner = cache()
    engines = [engine("new", "daemon-0"), engine("serving", "daemon-0", {"status": "True"})]
    (gate,) = decided(snapshot(owner, [replica(owner, 0, stage)], engines))
    assert (gate.engine.name, gate.verdict.holds) == ("new", stage == "Ready")


def test_a_gate_that_already_says_why_is_not_written_again():
    (held,) = decided(snapshot(None, engines=[engine("a")]))
    gate = {"status": "False", "reason": held.verdict.reason, "message": held.verdict.message}
    assert list(decided(snapshot(None, engines=[engine("a", gate=gate)]))) == []


BY_KUBELET = {"conditions": [{"type": "DisruptionTarget", "reason": "TerminationByKubelet"}]}


@pytest.mark.parametrize(
    ("daemon", "action"),
    [
        (GOING, Evict),
        ({"deletionTimestamp": "2026-01-01T12:01:00Z"}, Delete),
        ({"uid": "a-successor"}, Delete),
        ({"status": {"phase": "Failed"}}, Delete),
        ({"status": BY_KUBELET}, Delete),
    ],
)
def test_a_budget_counts_only_while_the_daemon_pod_can_wait(daemon, action):
    seen = snapshot(cache(), [replica(cache(), **daemon)], [engine("a", "daemon-0", OPEN)])
    assert list(map(type, decided(seen))) == [action]


def test_a_slot_is_taken_until_its_engine_has_ended_and_is_promised_once():
    owner = cache(enginesPerReplica=1)
    engines = [engine("old", "daemon-0", OPEN, going=True), engine("a"), engine("b")]
    assert outcomes(snapshot(owner, [replica(owner)], engines)) == {"a": "SlotFreeing", "b": "NoRoom"}
    engines[0].body["status"]["phase"] = "Succeeded"
    assert outcomes(snapshot(owner, [replica(owner)], engines)) == {"a": 0, "b": "NoRoom"}


def test_a_warm_slot_is_waited_for_and_a_failing_replica_comes_last():
    owner = cache(replicas=3, enginesPerReplica=1)
    replicas = [replica(owner, 0, "Failed"), replica(owner, 1, "Filling"), replica(owner, 2)]
    engines = [engine("old", "daemon-2", OPEN, going=True), *map(engine, "abc")]
    assert outcomes(snapshot(owner, replicas, engines)) == {"a": "SlotFreeing", "b": 1, "c": 0}


class TestRollingUpdate:
    def outcomes(self, *engines):
        owner = cache(replicas=2, enginesPerReplica=1)
        revisions = {"web-1": 1, "web-2": 2, "web-3": 3, "other-3": 3}
        return outcomes(snapshot(owner, [replica(owner, 0), replica(owner, 1)], engines, revisions=revisions))

    old = (engine("old0", "daemon-0", OPEN), engine("old1", "daemon-1", OPEN))

    def test_two_successors_evict_one_predecessor(self):
        found = self.outcomes(*self.old, engine("a", owner="web-2"), engine("b", owner="web-2"))
        assert found == {"a": "AwaitingPredecessor", "b": "AwaitingPredecessor", "old0": Evict}

    def test_none_goes_while_a_successor_is_unready(self):
        found = self.outcomes(self.old[0], engine("a", "daemon-1", owner="web-2"), engine("b", owner="web-2"))
        assert Evict not in found.values()

    def test_the_successor_gets_the_slot_before_the_predecessors_replacement(self):
        found = self.outcomes(self.old[0], engine("again"), engine("new", owner="web-2"))
        assert found == {"new": 1, "again": "NoRoom"}

    def test_the_replacement_of_a_bad_revisions_pod_evicts_nobody(self):
        bad = engine("bad", "daemon-1", owner="web-2", going=True)
        found = self.outcomes(self.old[0], bad, engine("again", owner="web-2"), engine("fix", owner="web-3"))
        assert found == {"fix": "SlotFreeing", "again": "NoRoom"}

    def test_anti_affinity_to_its_predecessors_is_no_deadlock(self):
        successor = engine("a", owner="web-2", **apart("kubernetes.io/hostname", "llama"))
        assert self.outcomes(*self.old, successor) == {"a": "AwaitingPredecessor", "old0": Evict}

    @pytest.mark.parametrize("owner", ["web-1", "other-3", None])
    def test_no_other_pod_evicts(self, owner):
        assert self.outcomes(*self.old, engine("a", owner=owner)) == {"a": "NoRoom"}


def test_with_dra_right_guesses_are_bound_and_a_wrong_one_is_remade_only_for_a_free_slot():
    owner = cache(gpus=1, replicas=3)
    replicas = [replica(owner, index, gpus=["GPU"], access=Access.DRA) for index in range(3)]
    engines = [engine(name, of=owner, claim="llama-gpus-0") for name in "abcd"]
    engines += [
        engine("bare", of=owner, claim="llama-gpus-0", owner=None),
        engine("z", of=owner, claim="llama-gpus-1"),
    ]
    found = outcomes(snapshot(owner, replicas, engines, access=Access.DRA))
    assert found == {"a": 0, "z": 1, "b": Remake, "bare": "NoRoom", "c": "NoRoom", "d": "NoRoom"}


REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def on_nodes(key, operator, *values, kind="matchExpressions"):
    term = {kind: [{"key": key, "operator": operator, "values": values}]}
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{}, term]}}}}


def apart(topology, label):
    term = {"topologyKey": topology, "labelSelector": {"matchLabels": {"weightcache.io/cache": label}}}
    return {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}


TAINT = {"key": "k", "value": "v", "effect": "NoSchedule"}


def bounded(operator, bound, value):
    tolerations = [{"key": "k", "operator": operator, "value": bound}]
    return {"tolerations": tolerations}, {"taints": [TAINT | {"value": value}]}


@pytest.mark.parametrize(
    ("spec", "node_spec", "fits"),
    [
        (on_nodes("size", "In", "8"), {}, True),
        (on_nodes("size", "NotIn", "8"), {}, False),
        (on_nodes("absent", "NotIn", "8"), {}, True),
        (on_nodes("absent", "Exists"), {}, False),
        (on_nodes("absent", "DoesNotExist"), {}, True),
        (on_nodes("size", "Gt", "7"), {}, True),
        (on_nodes("size", "Lt", "8"), {}, False),
        (on_nodes("absent", "Lt", "8"), {}, False),
        (on_nodes("metadata.name", "In", "here", kind="matchFields"), {}, True),
        ({}, {"unschedulable": True}, False),
        ({}, {"taints": [TAINT]}, False),
        ({}, {"taints": [TAINT | {"effect": "PreferNoSchedule"}]}, True),
        ({"tolerations": [{"key": "k", "value": "v"}]}, {"taints": [TAINT]}, True),
        ({"tolerations": [{"key": "k", "value": "w"}]}, {"taints": [TAINT]}, False),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, {"taints": [TAINT]}, False),
        ({"tolerations": [{"operator": "Exists"}]}, {"taints": [TAINT], "unschedulable": True}, True),
        (*bounded("Gt", "900", "1000"), True),
        (*bounded("Gt", "900", "900"), False),
        (*bounded("Lt", "900", "1000"), False),
        (*bounded("Lt", "900", "95"), True),
        (*bounded("Lt", "900", "high"), False),
        (apart("size", "llama"), {}, False),
        (apart("size", "another"), {}, True),
        (apart("kubernetes.io/hostname", "llama"), {}, True),
    ],
)
def test_a_pods_constraints(spec, node_spec, fits):
    here, there = (node(name, labels={"size": "8"}, **node_spec) for name in ("here", "there"))
    assert (objection(engine("a", **spec).body, here, [(engine("b").body, there)]) is None) == fits


class TestSidecarRollout:
    old, new = cache(placement="Sidecar"), cache(placement="Sidecar", model="/new")

    def reconcile(self, owner, engines, **more):
        """The cache with its next status, and what happens to the pods."""
        ready = updated_report(KeeperReport(), keeper_status("Ready"))
        seen = snapshot(owner, [Replica(each.body, ready) for each in engines], engines, **more)
        return owner.model_copy(update={"status": decide_status(seen, owner, None)}), outcomes(seen)

    def test_a_step_is_recorded_first_and_the_next_waits_for_a_successor(self):
        a, b, successor = (
            engine(name, name, OPEN, of=self.new if name == "c" else self.old) for name in "abc"
        )
        successor.body["metadata"]["creationTimestamp"] = "2026-01-01T11:00:00Z"
        owner, seen = self.new, []
        for engines in ([a, b], [a, b], [b], [b], [b, successor], [b, successor]):
            owner, happened = self.reconcile(owner, engines)
            seen.append(happened)
        assert seen == [{}, {"a": Evict}, {}, {}, {}, {"b": Evict}]

    def test_a_pod_on_a_lost_node_is_not_waited_for(self):
        engines = [
            engine("lost", "lost", of=self.old, going=True, nodeName="far"),
            engine("b", "b", OPEN, of=self.old),
        ]
        owner, _ = self.reconcile(self.new, engines, nodes={"far": node("far", "Unknown")})
        assert owner.status.replacing.pod == "b"


def test_no_engine_is_bound_to_a_replica_that_is_one_too_many():
    seen = snapshot(
        cache(), [replica(cache(), 0), replica(cache(), 1)], [engine("a", "daemon-0", OPEN), engine("b")]
    )
    assert outcomes(seen) == {"b": 0}


@pytest.mark.parametrize(("daemon", "grace"), [(GOING, 580), ({"uid": "a-successor"}, 30)])
def test_a_long_grace_period_is_cut_to_what_the_daemon_can_cover(daemon, grace):
    slow = engine("a", "daemon-0", OPEN, terminationGracePeriodSeconds=1800)
    (removal,) = decided(snapshot(cache(), [replica(cache(), **daemon)], [slow]))
    assert removal.grace_seconds == grace


def test_with_dra_a_pod_is_not_remade_while_the_webhook_would_guess_a_replica_that_it_cannot_have():
    owner = cache(gpus=1, replicas=2)
    picky = engine("a", of=owner, claim="llama-gpus-0", nodeSelector={"kubernetes.io/hostname": "node1"})
    for stage, outcome in (("Filling", "NoReplica"), ("Ready", Remake)):
        replicas = [
            replica(owner, index, at, ["GPU"], access=Access.DRA) for index, at in enumerate(("Ready", stage))
        ]
        assert outcomes(snapshot(owner, replicas, [picky], access=Access.DRA)) == {"a": outcome}
