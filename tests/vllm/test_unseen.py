"""Engines whose commands admission cannot see, and that cannot reach the hub."""

import json
import shutil
import sys

import pytest

from tests.support.hub import add_snapshot, stand_in_hub
from tests.support.processes import free_address
from tests.vllm.checkpoints import CASES, write_tokenizer
from tests.vllm.servers import EAGER, Process, Server
from tools.sandbox import ROOT
from weightcache.engines.dialect import INTERCEPT_VARIABLE, TRIPPED
from weightcache.engines.vllm.flags import VLLM

# As Ray Serve and Dynamo start it: with no command line, and with settings that name no load format.
EMBEDDING = """
import json, sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    small = dict(max_model_len=256, max_num_seqs=4, max_num_batched_tokens=512, gpu_memory_utilization=0.04)
    small |= dict(kv_cache_memory_bytes=10**8, enforce_eager=True)
    engine = LLM(sys.argv[1], **small, **json.loads(sys.argv[2]))
    greedy = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
    (reply,) = engine.generate(dict(prompt_token_ids=list(range(100, 132))), greedy)
    print("tokens", list(reply.outputs[0].token_ids), flush=True)
"""
# As Ray Serve does it: one process makes the config, and another, with none of its variables, serves.
MAKING = """
import pickle, sys
from vllm import AsyncEngineArgs

config = AsyncEngineArgs("team/model", max_model_len=256, enforce_eager=True).create_engine_config()
with open(sys.argv[1], "wb") as file:
    pickle.dump(config, file)
"""
USING = """
import pickle, sys
from vllm.tokenizers import cached_tokenizer_from_config

with open(sys.argv[1], "rb") as file:
    model = pickle.load(file).model_config
cached_tokenizer_from_config(model)
print("top_k", model.get_diff_sampling_param()["top_k"])
"""


def as_admitted(site, through):
    """tests/unit/test_unseen.py holds admission to these variables."""
    (hook := site.folder / "hook").mkdir()
    shutil.copy(ROOT / "deploy/image/sitecustomize.py", hook)
    plan = {"starts": [["vllm", "serve"]], "through": f"-m weightcache_daemon {through} --"}
    site.env |= {INTERCEPT_VARIABLE: json.dumps(plan), VLLM.tripwire: TRIPPED}
    site.env["PYTHONPATH"] = f"{hook}:{site.env['PYTHONPATH']}"


def embed(site, model, **settings):
    (program := site.folder / "embedding.py").write_text(EMBEDDING)
    return site.start(Process, [sys.executable, program, model, json.dumps(settings)])


def test_a_script_and_an_embedded_engine_attach_with_no_hub_and_another_tokenizer(sites, tmp_path):
    arguments = [*EAGER, "--tokenizer=other/repo"]
    with stand_in_hub(tmp_path) as hub:
        CASES["bf16-dense"].make(hub.folder)
        # The stand-in has one repository, so the daemon's own hub cache has the other.
        (snapshot := add_snapshot(tmp_path / "hub", "other/repo", "main", "b" * 40)).mkdir(parents=True)
        write_tokenizer(snapshot)
        (snapshot / "chat_template.jinja").write_text("the other's")
        site = sites("a")
        site.env["HF_HUB_OFFLINE"] = "0"
        keeper = site.keeper("team/model", arguments).ready()
    shutil.rmtree(tmp_path / "hub/models--other--repo")

    as_admitted(site, "run")
    site.env |= {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_ENDPOINT": f"http://{free_address()}"}
    server = site.start(Server, ["sh", "-c", 'eval "exec vllm serve team/model $@"', "--", *arguments])
    tokens, _ = server.answer(model="team/model")
    chat = dict(messages=[dict(role="user", content="a")], return_token_strs=True)
    assert "".join(server.post("/tokenize", chat)["token_strs"]).replace("Ġ", " ") == "the other's"
    assert ("Preloaded in" in server.log, keeper.hits()) == (True, {"hit": 1})
    server.kill()

    site.env["HF_HUB_OFFLINE"] = "1"
    embedded = embed(site, "team/model", tokenizer="other/repo")
    embedded.process.wait(500)
    assert (f"tokens {tokens}" in embedded.log, keeper.hits()) == (True, {"hit": 2})


def test_an_engine_that_has_left_our_plugin_out_does_not_load_from_disk(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    as_admitted(site, "launch")
    site.env["VLLM_PLUGINS"] = "stand_in_cpu"
    assert TRIPPED in embed(site, tmp_path).failure()


@pytest.mark.long
def test_an_embedded_engine_misses_other_weights_unless_it_may_fall_back(site, tmp_path):
    for folder, case in (("cached", "bf16-dense"), ("other", "bf16-native-dense")):
        CASES[case].make(tmp_path / folder)
    keeper = site.keeper(tmp_path / "cached", EAGER).ready()
    as_admitted(site, "launch")
    assert "holds other weights" in embed(site, tmp_path / "other").failure()
    assert "wanted dummy" in embed(site, tmp_path / "cached", load_format="dummy").failure()
    site.env["WEIGHTCACHE_FALLBACK"] = "1"
    (embedded := embed(site, tmp_path / "other")).process.wait(500)
    assert ("tokens [" in embedded.log, keeper.hits()["fallback"]) == (True, 1)


@pytest.mark.long
def test_a_config_that_another_process_has_made_finds_its_files_with_no_hub(sites, tmp_path):
    with stand_in_hub(tmp_path) as hub:
        CASES["bf16-dense"].make(hub.folder)
        (hub.folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
        site = sites("a")
        site.env["HF_HUB_OFFLINE"] = "0"
        site.keeper("team/model", EAGER).ready()
    as_admitted(site, "launch")
    site.env |= {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    for program in (MAKING, USING):
        step = site.start(Process, [sys.executable, "-c", program, tmp_path / "config"])
        assert step.process.wait(500) == 0
    assert "top_k 7" in step.log
