"""Engines whose commands admission cannot see, and that cannot reach the hub."""

import shutil
import sys

import pytest

from tests.sglang.servers import SMALL
from tests.support.hub import COMMIT, add_snapshot
from tests.support.processes import free_address
from tests.vllm.checkpoints import CASES, write_json, write_tokenizer
from tests.vllm.servers import Process
from weightcache.engines.dialect import TRIPPED

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

NAME = "team/model"


def answers(server):
    """The chat's prompt comes from the tokenizer's template, and its length from the tokenizer."""
    scores = server.answer()
    chat = dict(model=NAME, messages=[dict(role="user", content="a")], max_tokens=8, temperature=0)
    reply = server.post("/v1/chat/completions", chat)
    return scores, reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def test_a_script_with_no_route_to_the_hub_answers_as_a_plain_load(site, tmp_path):
    arguments, hub = [*SMALL, "--tokenizer-path=other/repo"], tmp_path / "hub"
    (model := add_snapshot(hub, NAME, "main", COMMIT)).mkdir(parents=True)
    CASES["bf16-dense"].make(model)
    (tokenizer := add_snapshot(hub, "other/repo", "main", "b" * 40)).mkdir(parents=True)
    write_tokenizer(tokenizer)
    (tokenizer / "chat_template.jinja").write_text("1234567")
    # That repository has only a tokenizer, which the hub's client notes when it asks for the config.
    (absent := tokenizer.parents[1] / ".no_exist" / tokenizer.name).mkdir(parents=True)
    (absent / "config.json").touch()
    site.env |= {"HF_HUB_CACHE": str(hub), "HF_ENDPOINT": f"http://{free_address()}"}
    expected = site.from_disk(NAME, arguments, answers)
    assert expected[-1] == 7
    keeper = site.keeper(NAME, arguments).ready()
    shutil.rmtree(tokenizer.parents[1])

    # The engine's own hub cache has another commit as main, which a plain SGLang would take.
    (stale := add_snapshot(tmp_path / "own", NAME, "main", "c" * 40)).mkdir(parents=True)
    write_json(stale / "config.json", {"model_type": "gpt2"})
    site.env |= {"HF_HUB_CACHE": str(tmp_path / "own"), "HF_HUB_OFFLINE": "0"}
    site.hide_commands(["launch"])
    script = site.script(f"cd /; {sys.executable} -u -m sglang.launch_server")
    server = site.server(NAME, arguments, program=script)
    assert (answers(server), keeper.hits()) == (expected, {"hit": 1})
    server.kill()

    site.env["HF_HUB_OFFLINE"] = "1"
    for name, more in (("team/other", []), (NAME, ["--revision=v2"])):
        log = site.server(name, [*arguments, *more], program=script).failure()
        assert ("couldn't connect" in log, "the tokenizer come from" in log) == (True, False)


def test_an_engine_that_the_launcher_has_not_started_does_not_load_from_disk(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    without_hook = site.env["PYTHONPATH"].rpartition(":")[0]  # nor our plugin's record
    site.hide_commands(["launch"])
    script = site.script(f"PYTHONPATH={without_hook} sglang serve")
    assert TRIPPED in site.server(tmp_path, SMALL, program=script).failure()

    embedding = f"import sglang; sglang.Engine(model_path='{tmp_path}', device='cpu')"
    log = site.start(Process, [sys.executable, "-c", embedding]).failure()
    assert "cannot attach an embedded SGLang" in log
