"""The hub cache with no weights that a builder leaves for engines."""

import os
from pathlib import Path

import pytest

from tests.support.hub import COMMIT, stand_in_hub
from tests.support.processes import free_address
from weightcache.engines import arguments, hub_copy
from weightcache.engines.options import Options
from weightcache.engines.vllm.flags import VLLM
from weightcache.protocol import messages as pb

NAME, SNAPSHOT = "team/model", f"models--team--model/snapshots/{COMMIT}"


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    (snapshot := tmp_path / "daemon" / SNAPSHOT).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text(name)
        (snapshot / name).symlink_to(tmp_path / name)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "daemon"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return snapshot


@pytest.mark.parametrize("is_builder_offline", [False, True])
def test_an_offline_engine_gets_real_files_and_no_weights(downloaded, tmp_path, is_builder_offline):
    hub_copy.save(COMMIT, [str(downloaded) if is_builder_offline else NAME, str(tmp_path)])
    assert hub_copy.environment_for(NAME, COMMIT) == {}  # it has the whole model itself
    os.environ["HF_HUB_CACHE"] = str(tmp_path / "engine")
    copy = Path(hub_copy.environment_for(NAME, COMMIT)["HF_HUB_CACHE"])
    (file,) = (each for each in copy.rglob("*") if each.is_file())
    assert (file, file.is_symlink(), file.read_text()) == (
        copy / SNAPSHOT / "config.json",
        False,
        "config.json",
    )
    assert hub_copy.environment_for(NAME, "b" * 40) == {}


def test_only_an_engine_that_gets_no_answer_is_taken_offline(downloaded, tmp_path):
    hub_copy.save(COMMIT, [NAME])
    with stand_in_hub(tmp_path):
        assert hub_copy.environment_for(NAME, COMMIT) == {}
    os.environ["HF_ENDPOINT"] = f"http://{free_address()}"
    assert hub_copy.environment_for(NAME, COMMIT)["HF_HUB_OFFLINE"] == "1"


def test_a_build_outlasts_a_copy_that_cannot_be_written(downloaded, tmp_path, caplog):
    os.environ["WEIGHTCACHE_CACHE_DIR"] = str(tmp_path / "config.json")
    hub_copy.save(COMMIT, [NAME])
    assert "will lack the config and the tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("more", "added"),
    [
        ("--revision=v2 --tokenizer=other/repo", ["--tokenizer-revision=v2"]),
        ("--revision=v2 --tokenizer=other/repo --tokenizer-revision=v3", []),
        ("--revision=v2 --tokenizer=team/model", []),
        (f"--revision={COMMIT} --tokenizer=other/repo", []),
    ],
)
def test_pinning_the_model_leaves_another_tokenizer_on_the_branch_that_was_written(more, added):
    manifest = pb.Manifest()
    manifest.fingerprint.source.MergeFrom(pb.Source(names=[NAME], revisions=["v2", COMMIT]))
    found = arguments.from_cache(Options.parse(VLLM, [NAME, *more.split()]), manifest, False)
    assert found == [f"--revision={COMMIT}", *added]
