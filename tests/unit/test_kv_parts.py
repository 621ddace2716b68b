"""How a KV cache is split for a loan, with the sizes of an 8B model on a real GPU, in blocks of 8 MiB."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

from weightcache.engines.vllm.takeover.kv import loan, ranks, sizes
from weightcache.engines.vllm.takeover.kv.loan import Loan, Parts
from weightcache.engines.vllm.takeover.kv.sizes import Claim, Fit, note_beside

REQUEST, STEP = 129, 264
# What a successor takes beside its KV cache, with an idle predecessor and with a busy one.
LEAST_TAKEN, MOST_TAKEN = 512, 660


def choose(top, now):
    return Parts.choose([Fit(now, top, core=384, successor=792, step=STEP)], top, top / (REQUEST - 1))


def test_a_large_cache_lends_half_and_a_small_one_as_much_as_a_successor_needs():
    assert choose(8000, 8000).ends == (4000, 8000)
    assert choose(1368, 1368).ends == (447, 1368)
    assert choose(600, 600).ends == (600,)


@pytest.mark.parametrize("whole", [920, 1368, 2000, 8000])
def test_each_successor_can_make_room_for_the_next(whole):
    kept, _ = choose(whole, whole).ends
    note_beside(Claim(1, 1))  # the tests put the environment back
    chance = random.Random(whole)
    for _ in range(30):
        now = whole - kept - chance.choice([LEAST_TAKEN, MOST_TAKEN])
        # A borrower knows only an upper bound of its size alone.
        parts = choose(whole + 640, now)
        (kept,) = parts.ends
        assert REQUEST <= kept <= min(now, whole - parts.least_loan)


@pytest.mark.parametrize("unused_gib", [0, 20])
def test_a_share_of_the_gpu_that_the_user_leaves_unused_makes_no_larger_loan(unused_gib, monkeypatch):
    """Of 79 GiB, the weights have 15, and the core has taken 2 and keeps 2 free."""
    cache = SimpleNamespace(physical_bytes=0, reserved_headroom_bytes=1 << 30, bytes_per_block=8 << 20)
    cache.physical_bytes_for = cache.bytes_per_block.__mul__
    runner = SimpleNamespace(extensible_kv_cache=cache)
    worker = SimpleNamespace(model_runner=runner, device=None, init_free_memory=64 << 30)
    monkeypatch.setattr(sizes, "_free", lambda _: 62 << 30)
    monkeypatch.setattr(sizes.torch.accelerator, "memory_reserved", lambda _: 1 << 30)
    assert sizes.measure(worker, (60 - unused_gib) * 128, False).successor == 7 * 128


@pytest.mark.parametrize(("room", "seconds"), [(2000, 1), (1069, 30)])
def test_a_borrower_waits_longer_for_less_than_it_hoped_for_but_grows(room, seconds, monkeypatch):
    answers, clock = {sizes.fitting: room, ranks.resize: True, sizes.claim: (0, 0)}, mock.Mock()
    core = mock.Mock(**{"model_executor.collective_rpc": lambda call, args=(): [answers[call]]})
    monkeypatch.setattr(loan, "time", clock)
    monkeypatch.setattr(loan, "Tail", mock.Mock())
    borrower = Loan(core, Parts(2227, (529,), least_loan=2227), lambda parts: None)
    for second in range(seconds + 1):
        assert borrower.parts.ends == (529,)
        clock.monotonic.return_value = 1000 + second
        borrower.fit(is_crowded=False)
    assert borrower.parts.ends == (529, room)


def test_a_small_cache_grows_only_once_its_neighbours_memory_has_stopped_coming_free():
    rooms, recorded = iter([50, 80, 97, 97]), []

    def in_ranks(function, args=()):
        return [next(rooms) if function is sizes.fitting else (1, 1)]

    core = mock.MagicMock(**{"model_executor.collective_rpc": in_ranks})
    loan = Loan(core, Parts(100, (50,)), recorded.append)
    assert [loan.fit(False).is_small for _ in range(4)] == [True, True, True, False]
    assert recorded == [Parts(100, (50, 97))]
