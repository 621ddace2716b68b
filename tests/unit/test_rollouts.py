"""What the controller does when a cache's spec changes, or a replica is needed beyond its number."""

from dataclasses import replace

import pytest

from tests.support.snapshots import (
    INSTALLATION,
    OPEN,
    cache,
    conditions,
    engine,
    extra,
    keeper_status,
    later,
    node,
    of_kind,
    replica,
    snapshot,
    steps,
    unplaced,
)
from weightcache_operator.controller.keepers import updated_report
from weightcache_operator.decisions.actions import Bind, Create, Delete, Remake, Restart, Retag
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.views import KeeperReport, Replica
from weightcache_operator.pods.wiring import spec_hash

OLD, NEW = (cache(replicas=2, enginesPerReplica=1, model=model) for model in ("/old", "/new"))
EXTRA = "weightcache.io/extra"


def changing(*new):
    """Two engines serve on the old spec."""
    engines = [engine(f"e{index}", f"daemon-{index}", OPEN) for index in (0, 1)]
    return snapshot(NEW, [replica(OLD, 0), replica(OLD, 1), *map(extra, new)], engines)


def test_one_new_replica_proves_the_spec_and_then_the_workload_is_restarted_once():
    assert steps(changing()) == [(Create, "llama-daemon-2")]
    for stage in ("Loading", "Failed", None):
        assert steps(changing(replica(NEW, 2, stage))) == []
    seen = changing(replica(NEW, 2))
    assert steps(seen) == [(Restart, "web")]
    assert "a rollout of Deployment web" in conditions(seen)["UpToDate"].message
    for each in seen.engines:
        each.body["metadata"]["annotations"]["weightcache.io/moving-to"] = spec_hash(NEW.spec)
    assert steps(seen) == []


def test_a_rollout_of_the_users_own_is_left_to_end():
    seen = changing(replica(NEW, 2))
    assert steps(replace(seen, engines=(*seen.engines, engine("next", "daemon-2", owner="web-2")))) == []


def test_a_pod_that_is_only_wired_otherwise_is_no_rollout():
    seen = changing(replica(NEW, 2))
    seen.engines[1].body["metadata"]["annotations"]["weightcache.io/wiring"] += ", CDI, nvidia"
    assert steps(seen) == [(Restart, "web")]


def test_only_a_pod_like_one_that_has_served_gets_the_old_weights():
    seen = changing(replica(NEW, 2, "Failed"))
    for owner, index in (("web-1", 0), ("web-2", 2), (None, 2)):
        engines = (seen.engines[1], engine("a", owner=owner))
        assert steps(later(seen, engines=engines)) == [(Bind, "a", index)]


def test_with_no_free_gpu_it_waits_and_says_so_until_an_old_replica_is_idle():
    seen = changing(unplaced(replica(NEW, 2)))
    assert steps(seen) == []
    assert "room for a replica of the new spec" in conditions(seen)["UpToDate"].message
    waiting = later(seen, engines=(seen.engines[1], engine("next", owner="web-2")))
    assert steps(waiting) == [(Delete, "llama-daemon-0")]


@pytest.mark.parametrize(
    ("new", "goes"),
    [
        (replica(NEW, 2), True),
        (unplaced(replica(NEW, 2)), True),
        (replica(NEW, 2, "Failed"), False),
        (unplaced(replica(NEW, 2), 'persistentvolumeclaim "typo" not found'), False),
    ],
)
def test_an_idle_replica_of_the_old_spec_outlasts_a_typo(new, goes):
    seen = snapshot(NEW, [replica(OLD, 0), new])
    assert (Delete, "llama-daemon-0") not in steps(seen)
    assert ((Delete, "llama-daemon-0") in steps(later(seen, 11))) == goes


def test_a_rollout_during_a_typo_leaves_the_old_replica_for_the_undo():
    typo = unplaced(replica(NEW, 2), 'persistentvolumeclaim "typo" not found')
    seen = snapshot(NEW, [replica(OLD, 0), typo], [engine("next", owner="web-2")])
    assert (Delete, "llama-daemon-0") not in steps(later(seen, 999))


def test_a_third_spec_takes_the_place_of_the_second_unless_that_serves():
    first, second, third = (cache(model=each) for each in ("/a", "/b", "/c"))
    seen = snapshot(third, [replica(first), extra(replica(second, 1))], [engine("a", "daemon-0", OPEN)])
    assert steps(seen) == [(Delete, "llama-daemon-1")]
    assert steps(replace(seen, replicas=seen.replicas[:1])) == [(Create, "llama-daemon-1")]
    assert steps(replace(seen, engines=(*seen.engines, engine("b", "daemon-1", OPEN, owner=None)))) == []


def test_a_broken_replica_goes_at_once_but_not_one_that_is_only_unheard():
    seen = snapshot(NEW, [replica(OLD, 0, None), replica(OLD, 1, None)], [engine("a", "daemon-0", OPEN)])
    assert [each for each in steps(seen) if each[0] is Delete] == [(Delete, "llama-daemon-1")]


def test_a_pod_with_no_workload_keeps_its_old_replica():
    one = cache(model="/new")
    seen = snapshot(
        one, [replica(OLD), extra(replica(one, 1))], [engine("job", "daemon-0", OPEN, owner=None)]
    )
    assert steps(later(seen, 999)) == []
    assert "job to end" in conditions(seen)["UpToDate"].message


def test_a_replica_beyond_the_number_stays_while_it_serves_and_then_counts_as_any_other():
    owner = cache(enginesPerReplica=1)
    engines = [engine("old", "daemon-0", OPEN), engine("new", "daemon-1", OPEN, owner="web-2")]
    seen = snapshot(owner, [replica(owner, 0), extra(replica(owner, 1))], engines)
    assert steps(later(seen, 999)) == []
    idle = later(seen, engines=engines[1:])
    assert (steps(idle), steps(later(idle, 11))) == ([], [(Delete, "llama-daemon-0")])
    last = later(idle, replicas=seen.replicas[1:])
    assert Retag(seen.replicas[1], {EXTRA: None}) in decide_replicas(last, INSTALLATION)


def test_a_pod_that_a_cordon_keeps_from_its_replica_gets_one_more_and_never_a_third():
    owner, nodes = cache(), {"node0": node("node0", unschedulable=True)}
    picky = engine("a", nodeSelector={"kubernetes.io/hostname": "node0"})
    seen = snapshot(owner, [replica(owner)], [picky], nodes=nodes)
    assert steps(seen) == [(Create, "llama-daemon-1")]
    assert steps(later(later(seen, replicas=(*seen.replicas, extra(replica(owner, 1)))), 999)) == []


@pytest.mark.parametrize("why", ["1 Insufficient memory", "1 node(s) didn't have free ports"])
def test_a_successor_that_its_node_cannot_take_is_made_again_for_a_replica_elsewhere(why):
    owner, old, new = cache(), engine("old", "daemon-0", OPEN), engine("new", "daemon-0", owner="web-2")
    scheduling = {"type": "PodScheduled", "reason": "Unschedulable", "message": why}
    new.body["status"] = {"conditions": [scheduling]}
    seen = snapshot(owner, [replica(owner)], [old, new])
    note, again = decide_engines(seen, INSTALLATION)
    assert (type(again), again.engine) == (Remake, new)
    note.pod.body["metadata"]["annotations"] |= note.annotations
    assert steps(replace(seen, engines=(old, engine("next", owner="web-2")))) == [(Create, "llama-daemon-1")]
    assert steps(replace(seen, engines=(old, engine("mend", owner="web-3")))) == [(Bind, "mend", 0)]


@pytest.mark.parametrize("neighbour", ["web-1", "batch-1", None])
def test_a_successors_replica_goes_where_the_models_claim_is_whichever_pod_is_listed_first(neighbour):
    owner = cache(model="pvc://store/llama", enginesPerReplica=2)
    serving = [engine("a", "daemon-0", OPEN, owner=neighbour), engine("old", "daemon-0", OPEN)]
    (made,) = of_kind(Create, snapshot(owner, [replica(owner)], [*serving, engine("new", owner="web-2")]))
    assert "node0" in str(made.body["spec"].get("affinity"))


def test_labels_and_annotations_change_in_place():
    before = cache(podTemplate={"labels": {"a": "1", "b": "1"}, "annotations": {"c": "1"}})
    (change,) = decide_replicas(
        snapshot(cache(podTemplate={"labels": {"a": "2"}}), [replica(before)]), INSTALLATION
    )
    assert isinstance(change, Retag)
    assert (change.labels, change.annotations["c"]) == ({"a": "2", "b": None}, None)
    assert list(decide_replicas(snapshot(before, [replica(before)]), INSTALLATION)) == []
    assert spec_hash(before.spec) == spec_hash(cache().spec)


def test_sidecars_are_restarted_by_their_workload_and_only_a_broken_one_is_deleted():
    old, new = cache(placement="Sidecar"), cache(placement="Sidecar", model="/new")
    engines = [engine("a", "a", OPEN, of=old), engine("b", "b", of=old)]
    reports = [updated_report(KeeperReport(), keeper_status(stage)) for stage in ("Ready", "Failed")]
    seen = snapshot(new, [Replica(at.body, said) for at, said in zip(engines, reports, strict=True)], engines)
    assert steps(seen) == [(Remake, "b"), (Restart, "web")]
