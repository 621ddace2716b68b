"""A replica moves when its engine does not fit on its node and another node would take both."""

from dataclasses import replace

import pytest

from tests.support.snapshots import GOING, NOW, of_kind, steps, unplaced
from tests.unit.test_targets import admitted, seeing, written
from weightcache_operator.decisions.actions import Create, Delete
from weightcache_operator.decisions.views import EnginePod, Pod

LARGE = {"requests": {"cpu": "6"}, "limits": {"nvidia.com/gpu": "1"}}
SCOUT = "llama-scout"


def cramped(why="1 Insufficient cpu", **status):
    pod = admitted(written(resources=LARGE, spec={"nodeSelector": {"pool": "gpu"}}), serves_on=0)
    pod.body["spec"]["nodeName"] = ""
    pod = EnginePod(unplaced(pod, why).body)
    pod.body["status"] |= status
    return seeing([pod], [pod])


def scout_for(seen, node=None, phase="Pending"):
    (body,) = (each.body for each in of_kind(Create, seen))
    body["metadata"] |= {"uid": SCOUT, "creationTimestamp": NOW.isoformat()}
    return Pod(body | {"spec": body["spec"] | {"nodeName": node}, "status": {"phase": phase}})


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


@pytest.mark.parametrize(
    ("node", "phase", "expected"),
    [
        (None, "Pending", []),
        ("node1", "Pending", []),
        ("node0", "Succeeded", []),
        ("node1", "Succeeded", [(Delete, "llama-daemon-0")]),
    ],
)
def test_the_replica_goes_only_once_there_is_a_better_node(node, phase, expected):
    assert steps(replace(cramped(), scout=scout_for(cramped(), node, phase))) == expected


def test_the_next_replica_follows_the_scout_which_then_goes():
    seen, pod = cramped(), admitted(written("b", resources=LARGE))
    seen = replace(seen, scout=scout_for(seen, "node1", "Succeeded"), engines=(pod,))
    seen.replicas[0].body["metadata"] |= GOING
    assert steps(seen) == [(Create, "llama-daemon-1")]
    (made,) = of_kind(Create, seen)
    assert "'values': ['node1']" in str(made.body["spec"]["affinity"]["nodeAffinity"])
    after = seeing([pod], [pod], [pod]).replicas[1]
    after.body["metadata"]["creationTimestamp"] = "2026-01-01T12:00:05Z"
    assert (Delete, SCOUT) in steps(replace(seen, replicas=(after,)))


@pytest.mark.parametrize("phase", ["Pending", "Succeeded"])
def test_a_scout_goes_if_the_engine_has_found_room_after_all(phase):
    pod = admitted(written(), serves_on=0)
    assert steps(replace(seeing([pod], [pod]), scout=scout_for(cramped(), "node1", phase))) == [
        (Delete, SCOUT)
    ]
