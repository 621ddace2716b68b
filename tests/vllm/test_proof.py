"""Whatever a model's loading does, an engine answers as it would from disk, or the cache is not offered."""

import json

import pytest

from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER


@pytest.fixture
def awkward(tmp_path):
    def make(name):
        classes = json.dumps({"Qwen3ForCausalLM": f"tests.vllm.awkward:{name}"})
        return [*CASES["bf16-native-dense"].make(tmp_path), *EAGER, f"--model-class-overrides={classes}"]

    return make


def test_numbers_that_loading_derives_from_the_weights_reach_the_engine(site, awkward, tmp_path):
    site.keeper(tmp_path, arguments := awkward("InAnAttribute")).ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == site.from_disk(tmp_path, arguments)


@pytest.mark.parametrize(
    ("name", "difference"),
    [
        ("InAClosure", "kept is code InAClosure.keep.<locals>.<lambda> when loaded and absent when attached"),
        ("InAGlobal", "the model answers prompt 1 with -"),
    ],
)
def test_state_that_cannot_be_cached_is_refused_with_the_first_difference(
    site, awkward, tmp_path, name, difference
):
    last = site.keeper(tmp_path, awkward(name)).failure().splitlines()[-1]
    assert last.startswith("weightcache: ProofFailed: ")
    assert difference in last
