"""Where a successor goes when its predecessor can lend it memory, and when that ends."""

from datetime import timedelta

import pytest

from tests.support.snapshots import (
    EARLIER,
    GOING,
    INSTALLATION,
    NOW,
    OPEN,
    SERVING,
    conditions,
    extra,
    of_kind,
    snapshot,
    steps,
    unplaced,
)
from tests.unit.test_server_replicas import client, ended, leader, vllm
from weightcache_operator.decisions.actions import Bind, Create, Remake, Retag, SetGate, Wake
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.health import failure_or_stall
from weightcache_operator.decisions.views import Replica

OWNER = vllm()
COST = "controller.kubernetes.io/pod-deletion-cost"
BESIDE, ELSEWHERE = [(Bind, "b", 0)], [(Create, "llama-daemon-1")]


def lending(owner=OWNER, index=0, ready_since=EARLIER):
    (daemon := leader(owner, index)).keeper.has_lender = True
    daemon.body["status"]["conditions"] = [{"type": "Ready", **OPEN, "lastTransitionTime": ready_since}]
    return daemon


def running_for(seconds, engine):
    state = {"running": {"startedAt": (NOW - timedelta(seconds=seconds)).isoformat()}}
    engine.body["status"]["containerStatuses"] = [{"name": "engine", "state": state}]
    return engine


def predecessor(owner=OWNER):
    return client("a", owner, "daemon-0", SERVING)


def actions(kind, *engines):
    return [
        at for at in decide_engines(snapshot(OWNER, [lending()], engines), INSTALLATION) if type(at) is kind
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], BESIDE),
        (["--gpu-memory-utilization=0.9", "--max-num-seqs=8"], BESIDE),
        (["--gpu-memory-utilization=0.3"], ELSEWHERE),
        (["--gpu-memory-utilization=$SHARE"], ELSEWHERE),
        (["--config=/etc/vllm.yaml"], ELSEWHERE),
        (["--kv-cache-memory-bytes=1G"], ELSEWHERE),
        (["--api-server-count=2"], ELSEWHERE),
    ],
)
def test_only_a_vllm_that_will_ask_for_room_starts_on_a_full_gpu(words, expected):
    engines = [predecessor(), client("b", OWNER, words=words)]
    assert steps(snapshot(OWNER, [lending()], engines)) == expected


@pytest.mark.parametrize("owner", [vllm("sglang"), vllm(enginesPerReplica=1)])
def test_neither_sglang_nor_a_cache_with_a_limit_borrows(owner):
    assert steps(snapshot(owner, [lending(owner)], [predecessor(owner), client("b", owner)])) == ELSEWHERE


def test_another_image_borrows_too_and_an_unready_engine_does_not_lend():
    (old := predecessor()).body["spec"]["containers"][0]["image"] = "earlier"
    for each, expected in ((old, BESIDE), (client("a", OWNER, "daemon-0"), ELSEWHERE)):
        assert steps(snapshot(OWNER, [lending()], [each, client("b", OWNER)])) == expected


def test_a_gpu_that_is_being_freed_comes_before_a_loan():
    owner = vllm(replicas=2)
    (leaving := client("c", owner, "daemon-1", SERVING)).body["metadata"] |= GOING
    engines = [predecessor(owner), leaving, client("b", owner)]
    assert steps(snapshot(owner, [lending(owner), lending(owner, 1)], engines)) == []


def test_a_borrower_that_fails_is_made_again_and_its_like_goes_elsewhere():
    failed = ended(client("b", OWNER, "daemon-0"), "weightcache: NoRoom: lower --max-model-len")
    (remake,), (mark,) = actions(Remake, predecessor(), failed), actions(Retag, predecessor(), failed)
    assert (remake.engine.name, "lower --max-model-len" in remake.message) == ("b", True)
    (daemon := lending()).body["metadata"]["annotations"] |= mark.annotations
    assert steps(snapshot(OWNER, [daemon], [predecessor(), client("b", OWNER)])) == ELSEWHERE
    assert steps(snapshot(OWNER, [daemon], [predecessor(), client("c", OWNER)])) == [(Bind, "c", 0)]
    assert actions(Remake, failed) == []


@pytest.mark.parametrize(
    ("age", "holds", "waits", "ends"),
    [(100, (), [500], 0), (600, (), [], 1), (900, ["weightcache.io/ready"], [], 0)],
)
def test_a_borrower_has_ten_minutes_to_serve_and_may_be_unready_after_that(age, holds, waits, ends):
    new = client("b", OWNER, "daemon-0", holds)
    running_for(age, new)
    new.body["metadata"]["creationTimestamp"] = (NOW - timedelta(seconds=50)).isoformat()
    assert [each.seconds for each in actions(Wake, predecessor(), new)] == waits
    assert len(actions(Remake, predecessor(), new)) == ends


def test_the_pod_that_waits_for_a_gpu_after_a_failed_loan_has_that_failure_as_its_reason():
    failed = ended(client("b", OWNER, "daemon-0"), "weightcache: CacheMiss: dtype: wanted float16")
    (mark,), daemon = actions(Retag, predecessor(), failed), lending()
    daemon.body["metadata"]["annotations"] |= mark.annotations
    seen = snapshot(OWNER, [daemon, extra(unplaced(leader(OWNER, 1)))], [predecessor(), client("b", OWNER)])
    (said,) = (each.verdict for each in of_kind(SetGate, seen))
    assert said.reason == "CacheMiss"
    assert "wanted float16" in said.message
    assert "Insufficient nvidia.com/gpu" in said.message


def test_a_borrower_whose_image_does_not_come_stays_and_says_so():
    new, waiting = client("b", OWNER, "daemon-0"), {"waiting": {"reason": "ImagePullBackOff"}}
    new.body["status"] |= {"startTime": EARLIER, "containerStatuses": [{"name": "engine", "state": waiting}]}
    seen = snapshot(OWNER, [lending()], [predecessor(), new])
    assert (steps(seen), conditions(seen)["Degraded"].reason) == ([], "ErrImagePull")
    new.body["status"]["containerStatuses"].append(
        {"name": "other", "state": {"terminated": {"exitCode": 1}}}
    )
    assert steps(seen) == [(Remake, "b")]


@pytest.mark.parametrize(
    ("age", "ready_for", "reason"),
    [(599, 900, "AsExpected"), (600, 900, "EngineUnready"), (900, 599, "AsExpected")],
)
def test_an_engine_that_never_passes_its_probes_is_reported_ten_minutes_after_its_weights_were_there(
    age, ready_for, reason
):
    daemon = lending(ready_since=(NOW - timedelta(seconds=ready_for)).isoformat())
    seen = snapshot(OWNER, [daemon], [running_for(age, client("b", OWNER, "daemon-0"))])
    assert (steps(seen), conditions(seen)["Degraded"].reason) == ([], reason)


@pytest.mark.parametrize(("age", "is_late"), [(899, False), (900, True)])
def test_beside_a_sidecar_the_ten_minutes_begin_after_its_build(age, is_late):
    pod, report = running_for(age, client("b", OWNER, "b")), lending().report
    pod.body["metadata"]["annotations"]["weightcache.io/spec-hash"] = "own"
    del report.status.stage_times[:]
    report.status.stage_times.add(stage="Loading", seconds=300)
    assert bool(failure_or_stall(pod, Replica(pod.body, report), NOW)) == is_late


def test_a_lender_goes_first_while_its_successor_serves_unless_its_user_chose_a_cost():
    old, new = predecessor(), client("b", OWNER, "daemon-0", ["ContainersReady"])
    assert actions(Retag, old, client("b", OWNER, "daemon-0")) == []
    (mark,) = actions(Retag, old, new)
    assert (mark.pod.name, [*mark.annotations], int(mark.annotations[COST]) < 0) == ("a", [COST], True)
    old.body["metadata"]["annotations"] |= mark.annotations
    assert (actions(Retag, old, new), actions(Retag, old)) == ([], [Retag(old, {COST: None})])
    old.body["metadata"]["annotations"][COST] = "5"
    assert actions(Retag, old, new) == actions(Retag, old) == []
