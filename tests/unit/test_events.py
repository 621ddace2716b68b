import asyncio
from unittest import mock

import pytest

from tests.support.snapshots import cache, replica, snapshot
from weightcache.protocol.status import condition
from weightcache_operator.api.status import Status
from weightcache_operator.controller.events import Recorder
from weightcache_operator.decisions.events import decide_events
from weightcache_operator.decisions.status import decide_status


def status(stage, *ended, untuned=None):
    only = replica(cache(), 0, stage)
    del only.keeper.stage_times[:]
    for name in ended:
        only.keeper.stage_times.add(stage=name, seconds=1.5)
    if untuned:
        verdict = condition(only.keeper, "Autotuned")
        verdict.status, verdict.reason = False, untuned
    return decide_status(snapshot(cache(), [only]), cache(), None)


def test_each_stage_is_told_once_even_if_it_was_never_seen_running():
    loading, ready = status("Loading", "Starting"), status("Ready", "Starting", "Loading", "Tuning")
    assert [each.reason for each in decide_events(Status(), loading)] == ["StageEnded", "Loading"]
    events = list(decide_events(loading, ready))
    assert events[0].message == "llama-daemon-0: Loading took 1.50 s, Tuning took 1.50 s"
    assert [each.reason for each in events[1:]] == [
        "WeightsLoaded",
        "Autotuned",
        "WorkspaceReleased",
        "Ready",
    ]
    assert list(decide_events(ready, ready)) == []


@pytest.mark.parametrize(("reason", "warns"), [("NoFlashInfer", False), ("TuningFailed", True)])
def test_a_failure_to_tune_warns_and_a_skip_does_not(reason, warns):
    events = {each.reason: each for each in decide_events(Status(), status("Ready", untuned=reason))}
    assert "Autotuned" not in events
    assert events["NotAutotuned"].message.startswith(reason)
    assert events["NotAutotuned"].warning == warns


def test_each_restart_of_an_engine_is_counted_and_told_once_even_through_a_keepers_silence():
    owner, only, told = cache(), replica(cache(), 0, "Ready"), []

    def look():
        nonlocal owner
        before = owner.status
        owner = owner.model_copy(update=dict(status=decide_status(snapshot(owner, [only]), owner, None)))
        told.extend(each for each in decide_events(before, owner.status) if each.reason == "EngineRestarted")
        return owner.status.replica_statuses[0].engine_restarts

    only.keeper.tallies.add(result="hit", count=7)
    assert look() is None
    only.keeper.tallies.add(result="restart", reason="CoreKilled", count=1)
    assert look() == look() == {"CoreKilled": 1}
    answering, only = only, replica(cache(), 0, None)
    assert look() == {"CoreKilled": 1}
    only = answering
    look()
    only.keeper.tallies[1].count = 2
    assert look() == {"CoreKilled": 2}
    assert [(each.message[:10], each.message[-8:], each.warning) for each in told] == [
        ("CoreKilled", "1 in all", True),
        ("CoreKilled", "2 in all", True),
    ]


def test_a_users_text_stays_text_in_an_event_and_in_the_log(caplog):
    caplog.set_level("INFO")
    metadata = dict(namespace="team", name="llama", uid="1")
    recorder = Recorder(kube := mock.AsyncMock(), "2027-01-01T00:00:00Z")
    recorder.add(dict(apiVersion="v1", kind="Pod", metadata=metadata), "CacheMiss", "a\nb\x1b[31m")
    asyncio.run(recorder.flush())
    assert kube.create.call_args.args[0]["message"] == r"a\nb\x1b[31m"
    assert caplog.messages[-1].endswith(r"CacheMiss: a\nb\x1b[31m")
