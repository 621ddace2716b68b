"""A server that fills its GPU makes room for a second, and whichever stays ends with all the memory."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.vllm.architectures import deep_model
from tests.vllm.checkpoints import Case
from tests.vllm.faults import Brake
from tests.vllm.servers import EAGER, ON_GPU
from tests.vllm.test_takeover import ask, like

pytestmark = [pytest.mark.timeout(1200), pytest.mark.alone]

FLAGS = [
    "--max-model-len=256",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=512",
    "--served-model-name=base",
]
# A GPU's blocks are large enough to be few, and its graphs must outlast each change of size.
FLAGS += (
    ["--block-size=64", "-cc.mode=0"] if ON_GPU else ["--block-size=32", "--dtype=float32", "--enforce-eager"]
)
LAUNCH, FORK, STANDBY = ["launch"], ["run"], ["run", "--standby"]
HELD = dict(prompt=list(range(100, 190)), logprobs=0, max_tokens=80, stream=True)
STOP_ONCE_LOADED = """
import os, signal
from weightcache.engines.vllm.takeover.kv import room

def register():
    room.note_load = lambda: os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture
def start(site, tmp_path):
    def start(through, *more):
        if not keepers:
            built_with = [*FLAGS, *more, *(each for each in EAGER if "memory" in each)]
            keepers.append(site.keeper(tmp_path, built_with).ready())
        return site.server(tmp_path, [*FLAGS, *more], through)

    Case(deep_model).make(tmp_path)
    site.share_a_stand_in_gpu()
    start.keepers = keepers = []
    return start


@contextmanager
def steady_requests(server):
    """Each is tried once, and must be answered."""

    def send():
        count = 0
        while not done.wait(0 if ON_GPU else 0.3):
            body = dict(prompt=[100 + count % 500] * (130 if ON_GPU else 40), max_tokens=8, ignore_eos=True)
            assert server.post("/v1/completions", body)["usage"]["completion_tokens"] == 8
            count += 1
        return count

    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(send) for _ in range(4 if ON_GPU else 1)]
        try:
            yield
        finally:
            done.set()
    assert all(each.result() for each in senders)


def size_after_growth(server):
    return int(server.until(lambda: re.search(r"has grown from \d+ to (\d+) blocks", server.log))[1])


def crash_core(server):
    before = server.log.count("has taken over")
    server.living()[0].kill()
    server.until(lambda: server.log.count("has taken over") > before)


@pytest.mark.parametrize(
    ("old_way", "new_way", "layout"),
    [
        pytest.param(LAUNCH, FORK, [], id="launch-then-fork"),
        pytest.param(STANDBY, STANDBY, [], marks=pytest.mark.long, id="standby"),
        pytest.param(FORK, LAUNCH, [] if ON_GPU else ["-tp=2"], marks=pytest.mark.long, id="ranks"),
    ],
)
def test_a_rollout_on_a_full_gpu_fails_no_request_and_loses_no_memory(site, start, old_way, new_way, layout):
    site.share_a_stand_in_gpu(is_tight=old_way == LAUNCH)
    brake, old = Brake(site), start(old_way, *layout)
    expected, undisturbed = old.answer(), ask(old, HELD)
    (keeper,), full = start.keepers, int(re.search(r"Extended KV cache to (\d+)", old.log)[1])
    keeper.until(lambda: keeper.status().has_lender)

    with steady_requests(old):
        failing = start(LAUNCH, *layout)
        failing.until(lambda: "Lent" in old.log)
        failing.kill()
        assert size_after_growth(old) >= 0.99 * full
    if old_way == STANDBY:
        old.await_standby()

    # The blocks that came back are used first, so this request is in the way.
    brake.hold_at(40)
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(ask, old, dict(HELD, cache_salt="new"))
            old.until(lambda: brake.holds(1))
            with steady_requests(old):
                new = start(new_way, *layout)
                assert new.answer() == expected
            assert old.metric("vllm:num_preemptions_total") == 1
        finally:
            brake.release()
        # In bfloat16, a context that is computed again can give other tokens.
        assert held.result()[1:] == undisturbed[1:] if ON_GPU else held.result() == like(undisturbed)
    assert old.answer() == expected
    assert len(old.living()) == len(new.living()) == 1

    with steady_requests(new):
        if new_way != LAUNCH:
            crash_core(new)
        old.process.terminate()
        assert full * 1.01 >= size_after_growth(new) >= 0.99 * full
    assert new.answer() == expected
    if new_way == STANDBY:
        new.await_standby()
    if new_way != LAUNCH:
        crash_core(new)
        assert new.answer() == expected
    assert "The standby has ended" not in old.log + new.log


@pytest.mark.long
def test_a_successor_whose_predecessor_ends_while_it_starts_gets_all_the_memory(site, start):
    old = start(LAUNCH)
    expected, full = old.answer(), int(re.search(r"Extended KV cache to (\d+)", old.log)[1])
    site.add_plugin("stop_once_loaded", STOP_ONCE_LOADED)
    new = start(FORK)
    (core,) = new.until(lambda: [each for each in new.living() if each.status() == "stopped"])
    old.kill()
    core.resume()
    assert new.answer() == expected
    assert full * 1.01 >= size_after_growth(new) >= 0.99 * full


@pytest.mark.long
@pytest.mark.parametrize("way", [LAUNCH, FORK], ids=["launch", "fork"])
def test_an_engine_that_cannot_borrow_or_has_too_little_fails_once_and_costs_the_other_nothing(start, way):
    old = start(LAUNCH)
    expected, (keeper,) = old.answer(), start.keepers
    keeper.until(lambda: keeper.status().has_lender)
    with steady_requests(old):
        log = start(way, "--kv-cache-memory-bytes=1000000").failure()
        assert "with a KV cache of fixed size vLLM cannot start beside it" in log
        assert "Lent" not in old.log
        if not ON_GPU:
            log += start(way, "--max-model-len=2048").failure()
            assert "and the longest request needs 65" in log
            assert size_after_growth(old)
    assert "forking another" not in log
    assert old.answer() == expected
