"""The search for a request that crashes its core, against a model of a core."""

import random
import time
from types import SimpleNamespace

import pytest

from weightcache.engines.vllm.takeover.crash_budget import FAILED_START, CrashBudget
from weightcache.engines.vllm.takeover.ledger import BAN_SECONDS, Ledger

LENGTH = 12


def request(name, resumable=False, **settings):
    """Those whose names differ only after a dot are the choices, or the retries, of one request."""
    params = SimpleNamespace(__struct_fields__=["seed", *settings], seed=name, **settings)
    rest = dict.fromkeys(["prompt_embeds", "mm_features", "lora_request"])
    prompt = [*name.partition(".")[0].encode()]
    return SimpleNamespace(
        request_id=name, resumable=resumable, params=params, prompt_token_ids=prompt, **rest
    )


def ledger_of(*requests, can_resume_output=True):
    ledger = Ledger(can_resume_output)
    for each in requests:
        ledger.add(each)
    return ledger


def send(ledger):
    due = ledger.take_due()
    for entry, each in due:
        ledger.note_sent(entry, each)
    return {each.request_id: list(entry.tokens) for entry, each in due}


def serve(ledger, crashes_now):
    """Each request generates 0, 1, 2 and so on. Gives the answers, the failed requests and the crashes."""
    answers, failed, crashes, running, age = {}, [], 0, {}, {}
    while ledger.entries:
        running |= send(ledger)
        assert running
        if crashes_now({name: (len(tokens), age.get(name, 0)) for name, tokens in running.items()}):
            failed += ledger.crash().guilty
            crashes, running, age = crashes + 1, {}, {}
        for name, tokens in list(running.items()):
            answers.setdefault(name, []).append(token := len(tokens))
            tokens.append(token)
            age[name] = age.get(name, 0) + 1
            ledger.note(name, [token], is_last := len(tokens) == LENGTH)
            if is_last:
                del running[name]
    return answers, failed, crashes


@pytest.mark.parametrize("seed", range(200))
def test_only_the_poisoned_request_fails_within_four_crashes(seed):
    chance = random.Random(seed)
    names = [str(at) for at in range(chance.randint(1, 9))]
    poisoned, place, needs_decode = chance.choice(names), chance.randrange(7), chance.random() < 0.5

    def crashes_now(running):
        length, age = running.get(poisoned, (-1, 0))
        return length >= place and age >= needs_decode

    answers, failed, crashes = serve(ledger_of(*map(request, names)), crashes_now)
    answers.pop(poisoned, None)
    assert failed == [poisoned]
    assert answers == {name: list(range(LENGTH)) for name in names if name != poisoned}
    assert crashes <= 4


def test_crashes_with_progress_between_them_fail_nothing():
    answers, failed, crashes = serve(ledger_of(request("a")), lambda running: running["a"][1] == 4)
    assert (answers, failed, crashes) == ({"a": list(range(LENGTH))}, [], 2)


def test_the_like_of_a_poisoned_request_fail_with_it_and_for_a_while_after_it(monkeypatch):
    choices = [f"x.{at}" for at in range(8)]
    ledger = ledger_of(*map(request, [*choices, "a"]))
    answers, failed, crashes = serve(ledger, lambda running: running.keys() & choices)
    assert (answers, failed, crashes) == ({"a": list(range(LENGTH))}, choices, 3)
    later = request("x.again"), request("x", temperature=2), request("a")
    assert [*map(ledger.is_banned, later)] == [True, False, False]
    then = time.monotonic() + BAN_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: then)
    assert not ledger.is_banned(later[0])


@pytest.mark.parametrize("crashes", [2, 3, 4])
def test_a_backlog_that_has_waited_through_crashes_holds_up_no_stream(crashes):
    ledger = ledger_of(*map(request, ["live", *map(str, range(200))]))
    for _ in range(crashes):
        while "live" not in send(ledger):  # the one that was on trial may come first
            for _ in range(4):
                ledger.note(
                    next(name for name, each in ledger.entries.items() if each.is_in_core), [1], False
                )
        for _ in range(9):
            ledger.note("live", [1], is_last=False)
        ledger.crash()
    assert sum(bool(each.tokens) for each in ledger.entries.values()) <= 2
    first = send(ledger)
    for name in [*first] * 4:
        ledger.note(name, [1], is_last=False)
    assert "live" in first | send(ledger)


def test_a_suspect_that_is_aborted_holds_nothing_up():
    ledger = ledger_of(request("a"), request("b"))
    for _ in range(2):
        send(ledger)
        ledger.crash()
    ledger.add(request("new"))
    assert (send(ledger), send(ledger)) == ({"a": []}, {})
    ledger.close("a")
    ledger.close("b")
    assert send(ledger) == {"new": []}


def test_what_cannot_be_resumed_is_failed():
    ledger = ledger_of(request("stream", True), request("begun"), request("fresh"), can_resume_output=False)
    send(ledger)
    ledger.note("stream", [1], is_last=True)
    ledger.note("begun", [1], is_last=False)
    assert ledger.crash()[:2] == ([], ["stream", "begun"])
    assert send(ledger) == {"fresh": []}


@pytest.mark.parametrize("ends_before_the_last_piece", range(3))
def test_a_streamed_input_is_closed_once_every_piece_has_ended(ends_before_the_last_piece):
    ledger = ledger_of(request("a", True), request("a", True))
    send(ledger)
    for step in range(3):
        assert "a" in ledger.entries
        if step == ends_before_the_last_piece:
            ledger.add(request("a"))
            send(ledger)
        else:
            ledger.note("a", [1], is_last=True)
    assert not ledger.entries


def crashes_until_it_gives_up(names, poisoned, seconds):
    """Each request is sent once those before it have ended. None if it never gives up."""
    ledger, patience, crashes = ledger_of(), CrashBudget(5), 0
    for batch in names:
        for name in batch:
            ledger.add(request(name))
        while ledger.entries:
            if poisoned & (running := send(ledger)).keys():
                crashes += 1
                if not patience.outlasts(ledger.crash(), seconds):
                    return crashes
            else:
                for name in running:
                    ledger.note(name, [1], is_last=True)
    return None


@pytest.mark.parametrize("seconds", [1, 300])
@pytest.mark.parametrize(("batches", "crashes"), [(["a", "b", "c"], 5), (["abcdefghi"], 6)])
def test_an_engine_that_crashes_on_everything_is_given_up(batches, crashes, seconds):
    assert crashes_until_it_gives_up(batches, set("abcdefghi"), seconds) == crashes


@pytest.mark.parametrize("batch", ["xa", "xyza"])
def test_poisoned_requests_among_others_never_end_the_run(batch):
    assert crashes_until_it_gives_up([batch] * 20, set("xyz"), 1) is None


@pytest.mark.parametrize("names", ["axy", "xay", "axyz"])
def test_poisoned_requests_beside_a_long_stream_never_end_the_run(names):
    ledger, patience, failed = ledger_of(*map(request, names)), CrashBudget(5), []
    while len(ledger.entries) > 1:
        send(ledger)
        if any(each.is_in_core for name, each in ledger.entries.items() if name != "a"):
            failed += (crash := ledger.crash()).guilty
            assert patience.outlasts(crash, 1)
        else:
            ledger.note("a", [1], is_last=False)
    assert sorted(failed) == sorted(names.replace("a", ""))


def test_a_long_run_forgives_failed_starts():
    patience = CrashBudget(3)
    runs = [0, 0, 30, 0, 0, 0]
    assert [patience.outlasts(FAILED_START, seconds) for seconds in runs] == [True] * 5 + [False]
