"""The next core takes the KV memory of the last, and uses only the blocks that are whole."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.vllm import stray_writes
from tests.vllm.checkpoints import CASES
from tests.vllm.faults import Brake
from tests.vllm.servers import EXTENSIBLE, ON_GPU
from tests.vllm.test_takeover import ask, like

pytestmark = [pytest.mark.timeout(1200), pytest.mark.alone]

BLOCK = 32
FLAGS = [*EXTENSIBLE, "--dtype=float32", "--served-model-name=base", f"--block-size={BLOCK}"]


def prompt(number):
    return [100 + (number * 31 + place * place) % 500 for place in range(3 * BLOCK + 20)]


def found_cached(server, tokens):
    return server.complete(1, tokens)["usage"]["prompt_tokens_details"]["cached_tokens"]


def replace_core(server, act):
    """Gives the number of blocks that were whole, and of all that were cached."""
    before = server.log.count("has taken over")
    core = server.living()[0]
    act([*(each for each in server.living("Worker") if each in core.children()), core][0])
    server.until(lambda: server.log.count("has taken over") > before)
    return tuple(map(int, re.findall(r"with (\d+) of its (\d+) cached blocks whole", server.log)[before]))


@pytest.mark.parametrize(
    ("ours", "layout"),
    [(["--standby"], []), pytest.param([], [] if ON_GPU else ["-tp=2"], marks=pytest.mark.long)],
    ids=["standby", "fork-with-ranks"],
)
def test_whole_blocks_survive_and_damaged_ones_are_computed_again(site, tmp_path, ours, layout):
    arguments = [*CASES["bf16-dense"].make(tmp_path), *FLAGS, *layout]
    site.keeper(tmp_path, arguments).ready()
    brake, site.env["VLLM_SERVER_DEV_MODE"] = Brake(site), "1"
    stray_writes.add_to(site)
    server = site.server(tmp_path, [*arguments, "--enable-prompt-tokens-details"], ["run", *ours])
    settle = server.await_standby if ours else lambda: None
    server.complete(1, [100])
    requests = [dict(prompt=prompt(number), logprobs=0, stream=True) for number in range(3)]
    expected = [ask(server, each) for each in requests]
    assert server.post("/reset_prefix_cache", {}) == {"success": True}
    assert found_cached(server, prompt(9)) == 0

    with ThreadPoolExecutor() as pool:
        try:
            brake.hold_at(16)
            answers = pool.map(partial(ask, server), requests)
            server.until(lambda: brake.holds(3))
            settle()
            # Three blocks of the finished request, and four of each open one.
            assert replace_core(server, lambda process: process.kill()) == (15, 15)
            assert found_cached(server, prompt(9)) == 3 * BLOCK

            brake.hold_at(20)
            server.until(lambda: brake.holds(3))
            settle()
            whole, cached = replace_core(server, lambda each: each.send_signal(stray_writes.DAMAGE_AND_FAULT))
            assert 0 < whole < cached == 15
        finally:
            brake.release()
        assert [*answers] == [*map(like, expected)]
    assert "The standby has ended" not in server.log
