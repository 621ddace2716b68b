"""The hub cache with no weights that a builder leaves for engines."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.hub import COMMIT, add_snapshot
from tests.support.processes import free_address
from weightcache.engines import hub_copy
from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.options import Options
from weightcache.engines.sglang.flags import SGLANG
from weightcache.engines.vllm import settings
from weightcache.engines.vllm.flags import VLLM
from weightcache.engines.vllm.server import Vllm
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


def environment(engine="", cache="", revisions=("main", COMMIT), dialect=VLLM):
    given = (Options.parse(dialect, [NAME, *each.split()]) for each in (engine, cache))
    return hub_copy.environment_for(*given, pb.Source(names=[NAME], revisions=revisions))


def copied(cache_dir):
    return sorted(each.name for each in cache_dir.glob("*/*/**/*") if each.is_file())


@pytest.fixture
def saved(downloaded, tmp_path):
    hub_copy.save(COMMIT, [(NAME, COMMIT)])
    os.environ["HF_HUB_CACHE"] = str(tmp_path / "engine")


@pytest.mark.parametrize("is_builder_offline", [False, True])
def test_an_offline_engine_gets_real_files_and_no_weights(
    downloaded, tmp_path, cache_dir, is_builder_offline
):
    hub_copy.save(COMMIT, [(str(downloaded) if is_builder_offline else NAME, COMMIT), (str(tmp_path), None)])
    assert environment() == {}  # it has the whole model itself
    os.environ["HF_HUB_CACHE"] = str(tmp_path / "engine")
    file = Path(environment()["HF_HUB_CACHE"], SNAPSHOT, "config.json")
    assert (copied(cache_dir), file.is_symlink(), file.read_text()) == (["config.json"], False, "config.json")
    assert environment(revisions=["main", "b" * 40]) == {}


def test_the_copy_knows_of_a_tokenizers_repository_that_has_no_config(downloaded, tmp_path, cache_dir):
    add_tokenizer(tmp_path / "daemon", "main")
    for commit in "0" * 40, "b" * 40:
        (absent := tmp_path / "daemon/models--other--repo/.no_exist" / commit).mkdir(parents=True)
        (absent / "config.json").touch()
    hub_copy.save(COMMIT, [(NAME, COMMIT), ("other/repo", "main")])
    (note,) = cache_dir.glob("*/*/.no_exist/*/*")
    assert note.match(f"models--other--repo/.no_exist/{'0' * 40}/config.json")


def test_neither_other_revisions_nor_the_users_own_folders_are_copied(downloaded, tmp_path, cache_dir):
    own = tmp_path / "runs/snapshots/tokenizer"
    for file in (downloaded.with_name("b" * 40) / "secret.py", own / "vocab.txt", own.parent / "notes/a.txt"):
        file.parent.mkdir(parents=True)
        file.touch()
    (refs := downloaded.parents[1] / "refs").mkdir()
    (refs / "main").write_text(COMMIT)
    (refs / "unreleased").write_text("b" * 40)
    hub_copy.save(COMMIT, [(NAME, "main"), (str(own), None)])
    assert copied(cache_dir) == ["config.json", "main"]


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        (dict(revisions=["v1", COMMIT]), "what main is now; give --revision=v1"),
        (dict(engine="--revision=v2"), "what v2 is now; give --revision=main"),
        (dict(cache="--tokenizer=other/repo"), "the same --tokenizer"),
        (dict(cache="--tokenizer-mode=mistral"), "the same --tokenizer-mode"),
        (dict(cache="--skip-tokenizer-init"), "the same --skip-tokenizer-init"),
        (dict(engine="--tokenizer-revision=v3"), "the same --tokenizer-revision"),
        (dict(dialect=SGLANG, cache="--tokenizer-path=other/repo"), "the same --tokenizer-path"),
        (dict(dialect=SGLANG, engine="--tokenizer-path=other/repo"), "the same --tokenizer-path"),
        (
            dict(dialect=SGLANG, engine="--tokenizer-path=other/repo", cache="--tokenizer-path=other/repo"),
            "lacks other/repo at main; give the cache and the engine the same --revision",
        ),
    ],
)
@pytest.mark.usefixtures("saved")
def test_an_engine_that_may_need_other_files_is_not_given_these(case, advice, caplog):
    assert environment(**case) == {}
    assert advice in caplog.text


@pytest.mark.usefixtures("saved")
def test_a_copy_that_has_lost_a_file_is_not_used(caplog):
    Path(environment()["HF_HUB_CACHE"], SNAPSHOT, "config.json").unlink()
    assert environment() == {}
    assert "config.json is gone" in caplog.text


@pytest.mark.usefixtures("saved")
def test_an_engine_keeps_its_own_cache_if_that_has_the_files(tmp_path):
    (own := tmp_path / "engine" / SNAPSHOT).mkdir(parents=True)
    (own / "config.json").touch()
    assert environment() == {}


@pytest.mark.parametrize(("status", "is_offline"), [(200, False), (401, False), (429, False), (503, True)])
@pytest.mark.usefixtures("saved")
def test_only_an_engine_that_gets_no_answer_is_taken_offline(status, is_offline):
    class StandInHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), StandInHub) as hub:
        os.environ.update(HF_HUB_OFFLINE="0", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
        threading.Thread(target=hub.handle_request, daemon=True).start()
        assert bool(environment()) == is_offline
    assert environment()["HF_HUB_OFFLINE"] == "1"


def test_a_build_outlasts_a_copy_that_cannot_be_written(downloaded, tmp_path, caplog):
    os.environ["WEIGHTCACHE_CACHE_DIR"] = str(tmp_path / "config.json")
    hub_copy.save(COMMIT, [(NAME, COMMIT)])
    assert "will lack the config and the tokenizer" in caplog.text


def revisions_in(launch):
    given = Options.parse(VLLM, launch.words)
    return given.get("--revision"), given.get("--tokenizer-revision")


def attached(more):
    manifest, given = pb.Manifest(), Options.parse(VLLM, [NAME, *more.split()])
    manifest.fingerprint.source.MergeFrom(pb.Source(names=[NAME], revisions=["v2", COMMIT]))
    return revisions_in(Vllm().attaching(given, given, manifest, False))


def add_tokenizer(cache, branches):
    for digit, branch in enumerate(branches.split()):
        (snapshot := add_snapshot(cache, "other/repo", branch, str(digit) * 40)).mkdir(parents=True)
        (snapshot / "tokenizer.json").touch()


@pytest.mark.parametrize(
    ("revision", "more", "offline_with", "expected"),
    [
        ("v2", "--tokenizer=other/repo", "", "v2"),
        ("v2", "--tokenizer=other/repo", "v2", "v2"),
        ("v2", "--tokenizer=other/repo", "v2 main", "main"),
        ("v2", "--tokenizer=other/repo --tokenizer-revision=v3", "", "v3"),
        ("v2", "--tokenizer=team/model", "", None),
        (COMMIT, "--tokenizer=other/repo", "", None),
    ],
)
def test_pinning_the_model_leaves_another_tokenizer_where_plain_vllm_reads_it(
    revision, more, offline_with, expected, tmp_path
):
    os.environ.update(HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1" if offline_with else "0")
    add_tokenizer(tmp_path, offline_with)
    start = BuilderStart(Recipe(NAME, COMMIT, more.split(), []), tmp_path, tmp_path, True, 1, 0, "", revision)
    built = revisions_in(Vllm().building(start))
    assert built == attached(f"--revision={revision} {more}") == (COMMIT, expected)


@pytest.mark.parametrize(
    ("fetched", "is_offline", "expected"),
    [("v2", True, "v2"), ("main", True, "main"), ("main v2", False, "v2"), ("main", False, None)],
)
@pytest.mark.usefixtures("downloaded")
def test_a_copy_is_used_only_with_a_revision_of_the_tokenizer_that_it_has(
    fetched, is_offline, expected, tmp_path
):
    add_tokenizer(tmp_path / "daemon", fetched)
    hub_copy.save(COMMIT, [(NAME, COMMIT), *(("other/repo", each) for each in fetched.split())])
    os.environ.update(HF_HUB_CACHE=str(tmp_path / "engine"), HF_HUB_OFFLINE=str(int(is_offline)))
    os.environ["HF_ENDPOINT"] = f"http://{free_address()}"
    more = "--revision=v2 --tokenizer=other/repo"
    os.environ.update(environment(more, "--tokenizer=other/repo", ["v2", COMMIT]))
    assert (attached(more)[1] if hub_copy.is_in_use() else None) == expected


@pytest.mark.parametrize(("is_folder", "expected"), [(False, "main"), (True, None)])
def test_a_commit_applies_to_another_tokenizer_only_beside_a_folder(is_folder, expected, tmp_path):
    given = SimpleNamespace(load_format="weightcache", revision=COMMIT, tokenizer="other/repo")
    given.model, given.tokenizer_revision = str(tmp_path) if is_folder else NAME, None
    assert settings._after_adjusting(lambda read: read.tokenizer_revision)(given) == expected
