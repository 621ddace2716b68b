from dataclasses import replace

import pytest

from tests.support.snapshots import (
    INSTALLATION,
    NOW,
    OPEN,
    cache,
    conditions,
    engine,
    keeper_status,
    later,
    replica,
    snapshot,
    unplaced,
)
from weightcache.protocol.status import SEE_READY
from weightcache_operator.controller.keepers import updated_report
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.events import decide_events
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import KeeperReport, Replica


def ended(**terminated):
    return {"containerStatuses": [{"name": "keeper", "lastState": {"terminated": terminated}}]}


def test_ready_needs_every_replica():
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
        "UpToDate": ("True", "AsExpected"),
        "Degraded": ("True", "Filling"),
    }


def test_an_old_spec_or_no_replicas_is_not_ready():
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
def test_a_failure_is_shown_through_retries_and_cleared_by_success(status, reason, text):
    for stage in (None, "Loading"):
        found = conditions(snapshot(cache(), [replica(cache(), 0, stage, status=status)]))
        assert (found["Ready"].reason, found["Degraded"].status) == (reason, "True")
        assert text in found["Ready"].message
        said = {kind for kind, each in found.items() if each.reason == reason and each.message != SEE_READY}
        assert said == {"Ready"}
    assert conditions(snapshot(cache(), [replica(cache(), status=status)]))["Degraded"].status == "False"


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("'/mnt/weightcache-model/llama' is no folder", "'pvc://store/llama' is no folder"),
        ("/mnt/weightcache-model-1/a and /mnt/weightcache-model.", "pvc://other/a and pvc://store."),
        ("/mnt/weightcache-model-12/a", "/mnt/weightcache-model-12/a"),
        ("/host/mnt/weightcache-model/a", "/host/mnt/weightcache-model/a"),
    ],
)
def test_a_path_on_a_claim_is_shown_as_the_spec_writes_it(said, shown):
    owner = cache(model="pvc://store/llama", components=[{"name": "draft", "model": "pvc://other/a"}])
    status = ended(exitCode=1, message=f"weightcache: ModelNotFound: {said}")
    failing = replica(owner, 0, None, status=status)
    assert conditions(snapshot(owner, [failing]))["Ready"].message == f"{failing.name}: {shown}"


@pytest.mark.parametrize("stage", ["Failed", "Stale"])
def test_a_keepers_own_failure_degrades_before_the_kubelet_reports_it(stage):
    found = conditions(snapshot(cache(), [replica(cache(), 0, stage)]))
    assert (found["Ready"].reason, found["Degraded"].status) == ("InvalidModel", "True")


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        (["Ready", "Reloading"], "Reloading"),
        (["Ready", "Reloading", "Loading"], "Loading"),
        (["Stale"], "InvalidModel"),
        (["Ready", None, "Loading"], "OutOfMemory"),
    ],
)
def test_a_crash_is_no_reason_once_the_next_keeper_has_been_ready(stages, reason):
    heard = KeeperReport()
    for stage in stages:
        heard = updated_report(heard, keeper_status(stage)) if stage else replace(heard, status=None)
    body = replica(cache(), status=ended(exitCode=137, reason="OOMKilled")).body
    assert conditions(snapshot(cache(), [Replica(body, heard)]))["Ready"].reason == reason


def test_a_transition_time_moves_only_on_a_flip():
    first = snapshot(cache(), [replica(cache(), 0, "Loading")])
    loading = decide_status(first, first.cache, None)
    later = replace(
        first, taken=NOW.replace(hour=13), cache=first.cache.model_copy(update={"status": loading})
    )
    assert decide_status(later, later.cache, None) == loading
    found = conditions(replace(later, replicas=(replica(cache()),)))
    assert found["Scheduled"].last_transition_time == "2026-01-01T12:00:00Z"
    assert found["Ready"].last_transition_time == "2026-01-01T13:00:00Z"


@pytest.mark.parametrize(("silent", "reason"), [(False, "Starting"), (True, "KeeperUnreachable")])
def test_a_keeper_is_unreachable_only_after_a_restart_would_have_ended(silent, reason):
    body = replica(
        cache(), status={"podIP": "10.0.0.1", "conditions": [{"type": "ContainersReady", **OPEN}]}
    ).body
    assert (
        conditions(snapshot(cache(), [Replica(body, KeeperReport(silent=silent))]))["Ready"].reason == reason
    )


def running(since, unready_since):
    unready = {"type": "ContainersReady", "status": "False", "lastTransitionTime": unready_since}
    return {"containerStatuses": [{"state": {"running": {"startedAt": since}}}], "conditions": [unready]}


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]}, "ErrImagePull"),
        (ended(exitCode=1, message="weightcache: CacheMiss: dtype: wanted a, cached b"), "CacheMiss"),
        (ended(exitCode=1), "EngineCrashed"),
        (running("2026-01-01T01:00:00Z", "2026-01-01T02:00:00Z"), "EngineUnready"),
        (running("2026-01-01T01:00:00Z", "2026-01-01T00:59:00Z"), None),
    ],
)
def test_failing_engines_degrade_a_ready_cache_and_their_workload_is_told_once(status, reason):
    engines = [engine("a", "daemon-0", OPEN), engine("b", "daemon-0"), engine("c", "daemon-0")]
    for each in engines[1:]:
        each.body["status"] = status
    seen = later(snapshot(cache(), [replica(cache())], engines))
    said = seen.cache.status
    assert (said.ready, said.engines, said.reason) == ("1/1", "1/3", reason or "EngineStarting")
    assert conditions(seen)["Degraded"].status == str(bool(reason))
    told = [(str(at.workload), at.reason) for at in decide_events(cache().status, said) if at.workload]
    assert told == [("Deployment web", reason)] * bool(reason)
    assert list(decide_events(said, later(seen).cache.status)) == []


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("2 Insufficient nvidia.com/gpu", "Unschedulable"),
        ("pod has unbound immediate PersistentVolumeClaims", "NoReplica"),
    ],
)
def test_a_new_caches_wait_for_its_own_volume_is_no_failure_of_its_engines(said, reason):
    (gate,) = decide_engines(
        snapshot(cache(), [unplaced(replica(cache()), said)], [engine("a")]), INSTALLATION
    )
    assert gate.verdict.reason == reason
