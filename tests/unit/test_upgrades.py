"""Where a pod with a new image goes, when there is no GPU for a replica of that image."""

from dataclasses import replace

import pytest

from tests.support.snapshots import (
    SERVING,
    conditions,
    extra,
    later,
    of_kind,
    replica,
    snapshot,
    steps,
    unplaced,
)
from tests.support.targets import admitted, following, written
from tests.unit.test_loans import lending
from tests.unit.test_server_replicas import client, ended, leader, vllm
from tests.unit.test_targets import LABELLED
from weightcache_operator.decisions.actions import Bind, Create, Delete, Remake, Retag
from weightcache_operator.decisions.status import decide_status

NEXT = "vllm/vllm-openai:2"


def pod(name, revision, serves_on=None, **container):
    return admitted(written(name, revision, **container), serves_on=serves_on)


def made_for(engine, index, stage="Ready"):
    daemon = replica(following(), index, stage, ["GPU"], asked=engine.asked)
    if daemon.keeper:
        daemon.keeper.has_lender = True
    return daemon


def seeing(replicas, engines):
    return snapshot(following(), replicas, engines, target=LABELLED)


def test_a_new_image_first_asks_for_a_gpu_and_without_one_starts_beside_its_predecessor():
    old, new = pod("a", 1, 0), pod("b", 2, image=NEXT)
    host, own = made_for(old, 0), made_for(new, 1, "Loading")
    alone = seeing([host], [old, new])
    assert steps(alone) == [(Create, "llama-daemon-1")]
    assert steps(seeing([host, own], [old, new])) == [(Bind, "b", 1)]
    assert steps(seeing([host, unplaced(own)], [old, new])) == [(Bind, "b", 0)]
    refused = alone.cache.model_copy(update={"status": decide_status(alone, alone.cache, "exceeded quota")})
    assert steps(replace(alone, cache=refused)) == [(Bind, "b", 0)]


@pytest.mark.parametrize("args", [["org/other"], ["org/llama", "--dtype=float16"]])
def test_a_new_image_with_other_weights_waits(args):
    old, new = pod("a", 1, 0), pod("b", 2, image=NEXT, args=args)
    assert steps(seeing([made_for(old, 0), unplaced(made_for(new, 1, None))], [old, new])) == []


def test_an_idle_replica_gives_up_its_gpu_before_any_pod_becomes_a_guest():
    old, new = pod("a", 1, 0), pod("b", 2, image=NEXT)
    replicas = [made_for(old, 0), made_for(old, 1), unplaced(made_for(new, 2, None))]
    assert steps(seeing(replicas, [old, new])) == [(Delete, "llama-daemon-1")]


def test_a_rollout_that_has_found_one_gpu_goes_on_with_those_that_it_frees():
    old, first, second = pod("a", 1, 0), pod("b", 2, 1, image=NEXT), pod("c", 2, image=NEXT)
    host, waiting = made_for(old, 0), unplaced(made_for(second, 2, None))
    assert steps(seeing([host, made_for(first, 1), waiting], [old, first, second])) == []
    assert steps(seeing([host, made_for(old, 1), waiting], [old, first, second])) == [(Bind, "c", 0)]


def test_a_guest_that_fails_is_made_again_and_then_waits_for_a_gpu():
    old, failed = pod("a", 1, 0), pod("b", 2, 0, image=NEXT)
    failed.body["status"] = {}
    (host := made_for(old, 0)).keeper.has_lender = False
    seen = seeing([host], [old, ended(failed)])
    assert steps(seen) == steps(seeing([host], [failed])) == [(Remake, "b")]
    host.keeper.has_lender = True
    host.body["metadata"]["annotations"] |= of_kind(Retag, seen)[-1].annotations
    again = pod("c", 2, image=NEXT)
    assert steps(seeing([host, unplaced(made_for(again, 1, None))], [old, again])) == []


def test_status_names_a_guest_whose_replacement_goes_back_unless_its_own_replica_is_ready():
    host, again = made_for(pod("a", 1), 0), pod("c", 2, image=NEXT)
    seen = seeing([host], [pod("b", 2, 0, image=NEXT)])
    assert "llama-daemon-0 has another image than b" in conditions(seen)["UpToDate"].message
    assert steps(later(seen, engines=[again])) == [(Bind, "c", 0)]
    assert steps(later(seen, engines=[again], replicas=[host, made_for(again, 1)])) == [(Bind, "c", 1)]
    assert conditions(seeing([host], [pod("a", 1, 0)]))["UpToDate"].status == "True"


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [("vllm", {}, [(Bind, "b", 0)]), ("vllm", {"transport": "ipc"}, []), ("sglang", {}, [])],
)
def test_a_cache_that_was_changed_first_takes_the_new_pod_on_its_old_replica(name, spec, expected):
    before, after = vllm(name, **spec), vllm(name, image="next", **spec)
    small = [f"{after.spec.dialect.gpu_share}=0.4"]
    engines = [client("a", before, "daemon-0", SERVING, words=small), client("b", after, words=small)]
    replicas = [lending(before), unplaced(extra(leader(after, 1, None)))]
    assert steps(snapshot(after, replicas, engines)) == expected
