"""What a builder concludes from an engine's two starts."""

import math

import pytest

from weightcache.errors import InvalidModelError, UnprovenError
from weightcache.protocol import messages as pb
from weightcache_daemon.builder.engine import answers
from weightcache_daemon.builder.engine.build import judge_tuning


def repeats(*seconds):
    """Two prompts, of which only the second's last number varies."""
    return [[[-1.0], [-2.0, each]] for each in seconds]


def test_an_engine_that_repeats_itself_must_answer_bit_for_bit():
    answers.check_alike(repeats(-3.0, -3.0), repeats(-3.0, -3.0))
    with pytest.raises(UnprovenError, match=r"prompt 2 with -3\.0 when loaded and -2\.9999"):
        answers.check_alike(repeats(-3.0, -3.0), repeats(*[math.nextafter(-3.0, 0)] * 2))


def test_one_that_does_not_is_held_to_its_own_noise():
    answers.check_alike(repeats(-3.0, -3.01), repeats(-3.02, -3.03))
    with pytest.raises(UnprovenError, match="prompt 2"):
        answers.check_alike(repeats(-3.0, -3.01), repeats(-3.2, -3.21))


@pytest.mark.parametrize("number", [math.nan, -math.inf, None])
def test_an_answer_that_is_no_number_is_refused(number):
    with pytest.raises(InvalidModelError, match="NaN"):
        answers.check_usable(repeats(-3.0, number))


def test_no_answers_prove_nothing():
    with pytest.raises(UnprovenError, match="cannot be compared"):
        answers.check_usable([[], []])


@pytest.mark.parametrize(
    ("loading", "attached", "is_seeded", "verdict"),
    [
        (dict(profiled=9), dict(entries=2), False, (True, "Tuned")),
        (dict(), dict(entries=2), False, (True, "Cached")),
        (dict(), dict(entries=2), True, (True, "Seeded")),
        (dict(), dict(), False, (False, "NothingToTune")),
        (dict(profiled=9), dict(profiled=1, entries=2), False, (False, "TuningFailed")),
        (dict(profiled=9), dict(), False, (False, "TuningFailed")),
    ],
)
def test_tuned_means_that_an_attached_engine_timed_nothing(loading, attached, is_seeded, verdict):
    found = judge_tuning(pb.Tuning(**loading), pb.Tuning(**attached), is_seeded)
    assert (found.status, found.reason) == verdict
