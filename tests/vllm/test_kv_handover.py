"""The next core takes the KV memory of the last, and uses only the blocks that are whole."""

import re
import shutil
from functools import partial

import openai
import pytest
from safetensors.torch import load_file

from tests.vllm import stray_writes
from tests.vllm.checkpoints import CASES, write_adapter, write_tensors
from tests.vllm.faults import Brake
from tests.vllm.servers import EAGER, EXTENSIBLE, ON_GPU
from tests.vllm.test_takeover import ask, end_core, like, ranks_of

pytestmark = [pytest.mark.timeout(1200), pytest.mark.alone]

BLOCK, RANKS = 32, [] if ON_GPU else ["-tp=2"]
FLAGS = [*EXTENSIBLE, "--dtype=float32", "--served-model-name=base", f"--block-size={BLOCK}"]
FIXED_KV = [each for each in EAGER if each not in EXTENSIBLE]


def prompt(number):
    return [100 + (number * 31 + place * place) % 500 for place in range(3 * BLOCK + 20)]


def found_cached(server, tokens):
    return server.complete(1, tokens)["usage"]["prompt_tokens_details"]["cached_tokens"]


def replace_core(server, act):
    """Gives the number of blocks that were whole, and of all that were cached."""
    before = server.log.count("has taken over")
    end_core(server, lambda core: act(ranks_of(server, core)[0]))
    return tuple(map(int, re.findall(r"with (\d+) of its (\d+) cached blocks whole", server.log)[before]))


@pytest.mark.parametrize(
    ("ours", "layout"),
    [
        pytest.param(["--standby"], [], id="standby"),
        pytest.param([], RANKS, marks=pytest.mark.long, id="fork-with-ranks"),
        pytest.param(["--standby"], RANKS, marks=pytest.mark.long, id="standby-with-ranks"),
    ],
)
def test_whole_blocks_survive_and_damaged_ones_are_computed_again(site, tmp_path, pool, ours, layout):
    arguments = [*CASES["bf16-dense"].make(tmp_path), *FLAGS, *layout]
    site.keeper(tmp_path, [*arguments, *FIXED_KV]).ready()
    brake, site.env["VLLM_SERVER_DEV_MODE"] = Brake(site), "1"
    stray_writes.add_to(site)
    server = site.server(tmp_path, [*arguments, "--enable-prompt-tokens-details"], ["run", *ours])
    settle = server.await_standby if ours else lambda: None
    server.complete(1, [100])
    requests = [dict(prompt=prompt(number), logprobs=0, stream=True) for number in range(3)]
    expected = [ask(server, each) for each in requests]
    assert server.post("/reset_prefix_cache", {}) == {"success": True}
    assert found_cached(server, prompt(9)) == 0

    def damage(process):
        process.send_signal(stray_writes.DAMAGE_AND_FAULT)
        brake.hold_at(28)  # as a GPU may report its fault only to later work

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
    whole, cached = replace_core(server, damage)
    assert 0 < whole < cached == 15
    brake.release()
    assert [*answers] == [*map(like, expected)]
    assert "The standby has ended" not in server.log


def test_no_answer_mixes_two_versions_of_an_adapter(site, tmp_path, pool, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    own, file = CASES["lora"].make(tmp_path), tmp_path / "adapter" / "adapter_model.safetensors"
    site.keeper(tmp_path, [*FLAGS, *FIXED_KV]).ready()
    brake, server = Brake(site), site.server(tmp_path, [*FLAGS, *own], ["run"])
    server.complete(1, [100])
    plain, adapted = (dict(prompt=prompt(0), logprobs=0, model=name) for name in ("base", "adapter"))
    expected, old = ask(server, plain), ask(server, adapted)

    def through_a_crash(tokens, change, message):
        brake.hold_at(tokens)
        kept, lost = (pool.submit(ask, server, each) for each in (plain, adapted))
        server.until(lambda: brake.holds(2))
        change()
        replace_core(server, lambda process: process.kill())
        brake.release()
        assert kept.result() == like(expected)
        with pytest.raises(openai.InternalServerError, match=message):
            lost.result()

    other = {name: each * (-1 if "lora_B" in name else 1) for name, each in load_file(file).items()}
    through_a_crash(4, lambda: write_tensors(file, other), "the adapter 'adapter' has changed")
    new = ask(server, adapted)
    assert like(old) != new == like(ask(server, dict(adapted, cache_salt="from no prefix cache")))

    # vLLM would look for a relative path on the hub, once it has gone.
    write_adapter(tmp_path / "first")
    moved = dict(lora_name="adapter", lora_path="first/adapter", load_inplace=True)
    through_a_crash(5, lambda: server.post("/v1/load_lora_adapter", moved, parse=bytes), "has changed")
    assert ask(server, adapted) == like(old)
    through_a_crash(
        6, lambda: shutil.rmtree(tmp_path / "first"), "the files of the adapter 'adapter' have gone"
    )
    assert server.log.count("The core has died") == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype", "env"),
    [("bf16-native-dense", "bfloat16", dict(VLLM_BATCH_INVARIANT="1")), ("eagle", "float32", {})],
)
def test_with_cuda_graphs_greedy_answers_are_those_of_an_undisturbed_run(
    site, tmp_path, pool, case, dtype, env
):
    """Where vLLM's sums do not depend on its batches, or are too fine to change a token."""
    arguments = [*CASES[case].make(tmp_path), *FLAGS, f"--dtype={dtype}"]
    arguments.remove("--enforce-eager")
    site.env.update(env)
    site.keeper(tmp_path, [*arguments, *FIXED_KV]).ready()
    brake, server = Brake(site), site.server(tmp_path, arguments, ["run", "--standby"])
    server.complete(1, [100])
    more = [{}, dict(repetition_penalty=1.5), dict(min_tokens=40, logit_bias={1: 100}, ignore_eos=False)]
    requests = [
        dict(each, prompt=prompt(at), max_tokens=64, stream=True)
        for at, each in enumerate(more[: 2 + bool(env)])
    ]
    expected = [ask(server, each) for each in requests]

    brake.hold_at(20)
    answers = pool.map(partial(ask, server), [dict(each, cache_salt="new") for each in requests])
    server.until(lambda: brake.holds(len(requests)))
    server.await_standby()
    assert replace_core(server, lambda process: process.kill())[0] >= 3 * len(requests)
    brake.release()
    assert [*answers] == expected
