"""A replica moves when its engine does not fit on its node and another node would take both."""

from dataclasses import replace

import pytest

from tests.support.snapshots import (
    GOING,
    NOW,
    cache,
    engine,
    later,
    node,
    of_kind,
    replica,
    snapshot,
    steps,
    unplaced,
)
from tests.support.targets import admitted, following, written
from tests.unit.test_targets import seeing
from weightcache_operator.api.spec import Access
from weightcache_operator.decisions.actions import Create, Delete, Ensure
from weightcache_operator.decisions.fit import objection
from weightcache_operator.decisions.views import EnginePod, Pod
from weightcache_operator.pods.selectors import REQUIRED

LARGE = {"requests": {"cpu": "6"}, "limits": {"nvidia.com/gpu": "1"}}
SCOUT, MOVE = "llama-scout", [(Delete, "llama-daemon-0")]


def cramped(why="1 Insufficient cpu", **status):
    pod = admitted(written(resources=LARGE, spec={"nodeSelector": {"pool": "gpu"}}), serves_on=0)
    pod.body["spec"]["nodeName"] = ""
    pod = EnginePod(unplaced(pod, why).body)
    pod.body["status"] |= status
    return seeing([pod], [pod])


def scout_for(seen, node=None, phase="Pending", status=0):
    (body,) = (each.body for each in of_kind(Create, seen))
    body["metadata"] |= {"uid": SCOUT, "creationTimestamp": NOW.isoformat()}
    ended = [
        {"name": at["name"], "state": {"terminated": {"exitCode": status}}}
        for at in body["spec"]["containers"]
    ]
    proxy = {"name": "proxy", "state": {"terminated": {"exitCode": 143}}}
    state = {"phase": phase, "containerStatuses": [*ended, proxy] if node else []}
    return Pod(body | {"spec": body["spec"] | {"nodeName": node}, "status": state})


def test_a_scout_asks_for_the_room_of_both_on_their_nodes():
    spec = scout_for(cramped()).body["spec"]
    daemon, engine = (each["resources"] for each in spec["containers"])
    assert (daemon["limits"], engine["requests"]) == ({"nvidia.com/gpu": "1"}, {"cpu": "6"})
    assert spec["nodeSelector"] == {"pool": "gpu"}


@pytest.mark.parametrize(
    "seen", [cramped('persistentvolumeclaim "typo" not found'), cramped(nominatedNodeName="node0")]
)
def test_none_is_sent_where_another_node_would_not_help(seen):
    assert steps(seen) == []


def test_none_is_sent_for_a_replica_that_could_not_be_made_again_or_has_just_moved():
    assert (Create, SCOUT) not in steps(replace(cramped(), cache=following(autotune="Off")))
    metadata = (seen := cramped()).replicas[0].body["metadata"]
    metadata["annotations"]["weightcache.io/scouted-by"] = "earlier"
    metadata["creationTimestamp"] = NOW.isoformat()
    assert (steps(later(seen, 3599)), steps(later(seen, 3600))) == ([], [(Create, SCOUT)])


@pytest.mark.parametrize(
    ("answer", "at_once", "in_the_end"),
    [
        ((None, "Pending"), [], []),
        (("node1", "Running"), [], []),
        (("node0", "Succeeded"), [], [(Delete, SCOUT)]),
        (("node1", "Failed", 128), [], [(Delete, SCOUT)]),
        (("node1", "Failed"), MOVE, MOVE),
        (("node1", "Succeeded"), MOVE, MOVE),
    ],
)
def test_the_replica_goes_only_once_there_is_a_better_node(answer, at_once, in_the_end):
    seen = replace(cramped(), scout=scout_for(cramped(), *answer))
    assert (steps(seen), steps(later(seen, 180))) == (at_once, in_the_end)


def test_the_next_replica_follows_the_scout_which_then_goes():
    seen, pod = cramped(), admitted(written("b", resources=LARGE))
    seen = replace(seen, scout=scout_for(seen, "node1", "Succeeded"), engines=(pod,))
    seen.replicas[0].body["metadata"] |= GOING
    assert steps(seen) == [(Create, "llama-daemon-1")]
    (made,) = of_kind(Create, seen)
    assert "'values': ['node1']" in str(made.body["spec"]["affinity"]["nodeAffinity"])
    after = seeing([pod], [pod], [pod]).replicas[1]
    after.body["metadata"]["annotations"] = made.body["metadata"]["annotations"]
    assert steps(later(replace(seen, engines=()), 180)) == [(Delete, SCOUT)]
    assert (Delete, SCOUT) in steps(replace(seen, replicas=(after,)))


@pytest.mark.parametrize("phase", ["Pending", "Succeeded"])
def test_a_scout_goes_if_the_engine_has_found_room_after_all(phase):
    pod = admitted(written(), serves_on=0)
    assert steps(replace(seeing([pod], [pod]), scout=scout_for(cramped(), "node1", phase))) == [
        (Delete, SCOUT)
    ]


def explicit(template=None, claim=None, **spec):
    owner = cache(gpus=2, podTemplate=template or {})
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | {"kubernetes.io/hostname": "node0"}
    pod = engine("a", "daemon-0", of=owner, claim=claim, nodeName="", **spec)
    access = Access.DRA if claim else Access.DEVICE_PLUGIN
    daemon = replica(owner, gpus=["GPU"], access=access)
    return snapshot(owner, [daemon], [EnginePod(unplaced(pod, "1 Insufficient cpu").body)], access=access)


def test_with_no_target_a_scout_takes_only_a_node_that_both_pods_allow():
    def among(key, *values):
        terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": [at]}]} for at in values]
        return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}

    shared, own = ({"key": key, "operator": "Exists"} for key in ("shared", "own"))
    daemon = {"nodeSelector": {"a": "1"}, "affinity": among("b", "1", "2"), "tolerations": [shared, own]}
    of_pods = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "a", "labelSelector": {}}]}}
    itself, other = ({"topologyKey": "a", "labelSelector": {"matchLabels": at}} for at in ({}, {"app": "db"}))
    of_pods["podAffinity"] = {REQUIRED: [itself, other]}
    pod = {"nodeSelector": {"c": "1"}, "affinity": among("d", "1", "2") | of_pods, "tolerations": [shared]}
    scout = scout_for(explicit(daemon | {"priorityClassName": "high"}, **pod)).body
    labels = {"a": "1", "b": "2", "c": "1", "d": "1"}

    def allows(labels, taint="shared"):
        return not objection(
            scout, node("node1", labels=labels, taints=[{"key": taint, "effect": "NoSchedule"}])
        )

    assert allows(labels)
    assert not any([allows(labels, "own"), *(allows(labels | {key: "3"}) for key in labels)])
    assert scout["spec"]["affinity"]["podAntiAffinity"] == of_pods["podAntiAffinity"]
    assert scout["spec"]["affinity"]["podAffinity"] == {REQUIRED: [other]}
    assert "priorityClassName" not in scout["spec"]


def test_with_no_target_the_replica_follows_its_scout_unless_its_engine_named_the_node():
    seen = replace(explicit(), scout=scout_for(explicit(), "node1", "Succeeded"))
    assert steps(seen) == MOVE
    (made,) = of_kind(Create, replace(seen, replicas=(), engines=()))
    assert "'values': ['node1']" in str(made.body["spec"]["affinity"]["nodeAffinity"])
    seen.engines[0].body["metadata"]["annotations"]["weightcache.io/pinned-to"] = "node0"
    assert steps(replace(seen, scout=None)) == []


def test_with_dra_a_scout_has_a_claim_of_its_own():
    template, scout = (each.body for each in of_kind(Ensure | Create, explicit(claim="llama-gpus-0"))[-2:])
    assert template["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] == 2
    (claim,) = scout["spec"]["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == template["metadata"]["name"]
    assert scout["spec"]["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]


def test_none_is_sent_for_a_jobs_pod_whose_deletion_would_count_as_a_failure():
    (owner,) = (seen := explicit()).engines[0].body["metadata"]["ownerReferences"]
    owner |= {"apiVersion": "batch/v1", "kind": "Job"}
    assert steps(seen) == []
    assert steps(replace(seen, scout=scout_for(explicit(), "node1", "Succeeded"))) == [(Delete, SCOUT)]


LLM = {"key": "pool", "value": "llm", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (LLM, LLM | {"operator": "Equal"}),
        (LLM, LLM | {"value": "5"}),
        (LLM, {"key": "pool", "operator": "Exists"}),
        (LLM, {"key": "", "operator": "Exists", "effect": ""}),
        (LLM | {"effect": ""}, {"operator": "Exists", "effect": "NoSchedule"}),
        ({"key": "pool"}, {"key": "pool", "operator": "Exists"}),
        ({"key": "pool", "operator": "Gt", "value": "3"},) * 2,
        ({"key": "pool", "operator": "Gt", "value": "3"}, LLM | {"value": "5"}),
    ],
)
def test_a_scout_tolerates_just_what_both_pods_do_however_they_spell_it(one, other):
    taints = [
        LLM,
        *(LLM | {"value": at} for at in ("", "5")),
        LLM | {"effect": "NoExecute"},
        LLM | {"key": "a"},
    ]
    for daemons, engines in ((one, other), (other, one)):
        seen = explicit({"tolerations": [daemons]}, tolerations=[engines])
        pods = scout_for(seen), *seen.replicas, *seen.engines
        for taint in taints:
            scout, *both = (not objection(each.body, node("node0", taints=[taint])) for each in pods)
            assert scout == all(both), taint


def test_a_scout_has_each_claim_of_both_pods_once_but_not_the_sockets():
    def volumes(**claims):
        return [{"name": name, "persistentVolumeClaim": {"claimName": at}} for name, at in claims.items()]

    seen = explicit({"volumes": volumes(data="weights", a="shared")})
    seen.engines[0].body["spec"]["volumes"] += volumes(data="logs", b="shared")
    found = scout_for(seen).body["spec"]["volumes"]
    assert sorted(at["persistentVolumeClaim"]["claimName"] for at in found) == ["logs", "shared", "weights"]
    assert len({at["name"] for at in found}) == 3
