import pytest

from tests.support.snapshots import (
    GOING,
    INSTALLATION,
    OPEN,
    cache,
    engine,
    later,
    node,
    replica,
    snapshot,
)
from weightcache_operator.admission.admit import guess_claim
from weightcache_operator.api.spec import Access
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


@pytest.mark.parametrize("owner", ["../web-1", f"{'w' * 254}-1"])
def test_a_pod_whose_owner_has_an_impossible_name_has_no_workload_and_holds_up_no_other(owner):
    engines = [engine("odd", "daemon-0", OPEN, owner=owner), engine("a")]
    assert engines[0].workload is None
    assert outcomes(later(snapshot(cache(), [replica(cache())], engines))) == {"a": 0}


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


def test_an_engine_has_its_usual_grace_whether_or_not_a_forced_deletion_was_seen_halfway():
    halfway = {"deletionTimestamp": "2026-01-01T12:00:00Z", "deletionGracePeriodSeconds": 0}
    serving = engine("a", "daemon-0", OPEN)
    seen, unseen = (
        list(decided(snapshot(cache(), daemons, [serving])))
        for daemons in ([replica(cache(), **halfway)], [])
    )
    assert seen == unseen
    assert [each.grace_seconds for each in seen] == [30]


def test_no_budget_keeps_an_engine_that_serves_nobody():
    seen = snapshot(cache(), [replica(cache(), **GOING)], [engine("a", "daemon-0")])
    assert list(map(type, decided(seen))) == [Delete]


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
    owner = cache(gpus=1, replicas=2)

    def outcomes(self, *engines, owner=owner):
        replicas = [replica(owner, index, gpus=["GPU"]) for index in (0, 1)]
        return outcomes(snapshot(owner, replicas, [*self.old, *engines]))

    def pod(name, *state, of=owner, **more):  # noqa: N805
        return engine(name, *state, of=of, **more)

    old = (pod("old0", "daemon-0", OPEN), pod("old1", "daemon-1", OPEN))
    pod = staticmethod(pod)

    def test_each_replica_takes_one_successor_and_any_other_gets_a_new_replica(self):
        found = self.outcomes(*(self.pod(name, owner="web-2") for name in "abc"))
        assert found == {"a": 0, "b": 1, "c": "NoReplica"}

    def test_a_limit_that_the_user_has_set_holds_for_successors_too(self):
        owner = cache(gpus=1, replicas=2, enginesPerReplica=1)
        assert self.outcomes(self.pod("a", owner="web-2"), owner=owner) == {"a": "NoReplica"}

    def test_anti_affinity_to_its_predecessors_is_no_deadlock(self):
        successor = self.pod("a", owner="web-2", **apart("kubernetes.io/hostname", "llama"))
        assert self.outcomes(successor) == {"a": "NoReplica"}

    @pytest.mark.parametrize("owner", ["web-1", "other-3", None])
    def test_no_other_pod_gets_a_slot_or_a_replica(self, owner):
        assert self.outcomes(self.pod("a", owner=owner)) == {"a": "NoRoom"}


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


def test_with_dra_the_webhook_is_told_which_claim_a_remade_pod_needs_until_that_has_come():
    owner = cache(gpus=1, replicas=2)
    replicas = [
        replica(owner, index, at, ["GPU"], access=Access.DRA) for index, at in enumerate(("Ready", "Filling"))
    ]
    picky = engine("a", of=owner, claim="llama-gpus-0", nodeSelector={"kubernetes.io/hostname": "node1"})
    seen = snapshot(owner, replicas, [picky], access=Access.DRA)
    assert outcomes(seen) == {"a": Remake}
    bound = engine("b", "daemon-1", of=owner, claim="llama-gpus-1")
    guesses = []
    for engines in ([], [bound], [bound]):
        seen = later(seen, engines=engines)
        guesses.append(guess_claim("llama", seen.cache))
    assert guesses == ["llama-gpus-1", "llama-gpus-1", "llama-gpus-0"]
