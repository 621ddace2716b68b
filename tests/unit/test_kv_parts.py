"""How a KV cache is split for a loan, with the sizes of an 8B model on a real GPU, in blocks of 8 MiB."""

import random

import pytest

from weightcache.engines.vllm.takeover.kv.loan import Parts
from weightcache.engines.vllm.takeover.kv.sizes import BESIDE_VARIABLE, Fit

REQUEST, HEADROOM = 129, 264
# What a successor takes beside its KV cache, with an idle predecessor and with a busy one.
LEAST_TAKEN, MOST_TAKEN = 512, 660


def choose(top, now):
    return Parts.choose([Fit(now, top, core=384, successor=792, headroom=HEADROOM)], top, top / (REQUEST - 1))


def test_a_large_cache_lends_half_and_a_small_one_as_much_as_a_successor_needs():
    assert choose(8000, 8000).ends == (4000, 8000)
    assert choose(1368, 1368).ends == (447, 1368)
    assert choose(600, 600).ends == (600,)


@pytest.mark.parametrize("whole", [920, 1368, 2000, 8000])
def test_each_successor_can_make_room_for_the_next(whole, monkeypatch):
    kept, _ = choose(whole, whole).ends
    monkeypatch.setenv(BESIDE_VARIABLE, "1 1")
    chance = random.Random(whole)
    for _ in range(30):
        now = whole - kept - chance.choice([LEAST_TAKEN, MOST_TAKEN])
        # A borrower knows only an upper bound of its size alone.
        parts = choose(whole + 640, now)
        (kept,) = parts.ends
        assert REQUEST <= kept <= min(now, whole - parts.least_loan)
