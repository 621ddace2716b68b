"""SGLang's own readers find a tokenizer in another repository, though we pin the model."""

import json
import subprocess
import sys

import pytest

from tests.support.hub import COMMIT, add_snapshot
from tests.vllm.checkpoints import write_tokenizer
from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.options import Options
from weightcache.engines.sglang.flags import SGLANG
from weightcache.engines.sglang.server import TOKENIZER_VARIABLE, Sglang
from weightcache.protocol import messages as pb

NAME, OTHER = "team/model", "--tokenizer-path=other/repo"
# As SGLang's managers do, which import the readers before any plugin is loaded.
READING = f"""
from sglang.srt.hf_transformers import get_processor, get_tokenizer
from sglang.srt.plugins import load_plugins

load_plugins()
processor = get_processor("other/repo", revision="{COMMIT}", model_name="{NAME}")
tokenizers = [get_tokenizer(name, revision="{COMMIT}") for name in ("other/repo", "{NAME}")]
print(*(each.chat_template for each in (processor, *tokenizers)))
"""


def attaching(*words, revisions):
    manifest, given = pb.Manifest(), Options.parse(SGLANG, [f"--model-path={NAME}", *words])
    manifest.fingerprint.source.MergeFrom(pb.Source(names=[NAME], revisions=revisions))
    return Sglang().attaching(given, given, manifest, False)


@pytest.mark.parametrize(("written", "branch"), [(None, "main"), ("v2", "v2"), (COMMIT, "main")])
def test_the_builder_and_the_engine_pin_only_the_model(written, branch, tmp_path):
    start = BuilderStart(Recipe(NAME, COMMIT, [OTHER], []), tmp_path, tmp_path, True, 1, 0, "", written)
    engine = attaching(OTHER, *([f"--revision={written}"] if written else []), revisions=[branch, COMMIT])
    for launch in (Sglang().building(start), engine):
        assert Options.parse(SGLANG, launch.words).get("--revision") == COMMIT
        assert json.loads(launch.environment[TOKENIZER_VARIABLE]) == ["other/repo", branch]


def test_a_commit_beside_a_folder_is_the_tokenizers_own():
    assert TOKENIZER_VARIABLE not in attaching(OTHER, f"--revision={COMMIT}", revisions=[]).environment


def test_the_tokenizer_is_read_at_its_branch_and_the_model_at_its_commit(site, tmp_path):
    for name, ref, commit in ((NAME, "main", COMMIT), ("other/repo", "v2", "b" * 40)):
        (snapshot := add_snapshot(tmp_path, name, ref, commit)).mkdir(parents=True)
        write_tokenizer(snapshot)
        (snapshot / "chat_template.jinja").write_text(name)
        (snapshot / "config.json").write_text('{"model_type": "llama"}')
    env = site.env | attaching(OTHER, "--revision=v2", revisions=["v2", COMMIT]).environment
    env |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output([sys.executable, "-c", READING], env=env, text=True)
    assert said.split()[-3:] == ["other/repo", "other/repo", NAME]
