"""Where the wheels put their sockets, caches and tuning tables."""

import json
import os
from pathlib import Path

import pytest

from tests.support.stand_in_engines.engines import vllm_socket
from tests.support.wheel_nodes import (
    WHEEL_MARKS,
    Node,
    assert_agree,
    both,
    column,
    only_sglang,
    only_vllm,
)
from weightcache import caches
from weightcache.protocol.command_lines.dialects import DRAFT
from weightcache.protocol.sockets import SocketDir

pytestmark = WHEEL_MARKS


@only_vllm
def test_vllms_socket_names(node, draft):
    here = node(f"{DRAFT}={json.dumps(dict(method='eagle', model=str(draft), num_speculative_tokens=2))}")
    target, longest = map(Path, column(here.daemon(), "socket"))
    assert target == here.ours.folder / vllm_socket("GPU-0")
    assert (longest.parent, len(longest.name)) == (here.ours.folder, here.ours.LONGEST_SOCKET_NAME)


@only_sglang
def test_sglangs_socket_names_in_a_folder_with_braces(wheel, model, socket_dir, cache_dir):
    here = Node(wheel, model, SocketDir(socket_dir / "{a}"), cache_dir, ())
    (rank,) = here.daemon()["ranks"]
    path = Path(rank["socket"])
    assert (path.parent, path.suffix) == (here.ours.folder, ".sock")
    assert Path(rank["ready_file"]) == path.with_suffix(".ready")
    assert len(path.name) <= here.ours.LONGEST_SOCKET_NAME


@both
def test_compile_caches_go_to_our_folder(node, cache_dir, monkeypatch):
    here, folder = node(), caches.CacheDir(cache_dir)
    folder.compiled.mkdir()
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    caches.point_at(folder)
    here.env["VLLM_CACHE_ROOT"] = os.environ["VLLM_CACHE_ROOT"]
    assert Path(here.call("cache_root")).is_relative_to(folder.compiled)


@only_vllm
def test_we_count_the_entries_where_vllm_writes_its_table(node):
    here = node()
    table, store = map(Path, here.call("table_paths", here.daemon_words()))
    assert [str(store)] == [*here.env.values()]
    assert here.ours.tuned_entries(here.env) == 0
    table.write_text('{"_metadata": {}, "gemm": 1, "moe": 2}')
    assert here.ours.tuned_entries(here.env) == 2


@only_vllm
@pytest.mark.parametrize(
    ("words", "capability", "has_flashinfer", "tunes"),
    [
        ([], 90, True, True),
        ([], 89, True, False),
        ([], 90, False, False),
        (["--no-enable-flashinfer-autotune"], 90, True, False),
        (["--kernel-config.enable_flashinfer_autotune=false"], 90, True, False),
        (["-O0"], 90, True, False),
        (["-O0", "--enable-flashinfer-autotune"], 90, True, True),
        (["-sc", '{"method": "eagle", "model": "DRAFT", "num_speculative_tokens": 2}'], 90, True, False),
        (["-sc", '{"method": "ngram", "num_speculative_tokens": 2}'], 90, True, True),
    ],
)
def test_we_know_when_vllms_daemon_autotunes(
    node, draft, monkeypatch, words, capability, has_flashinfer, tunes
):
    here = node(*(word.replace("DRAFT", str(draft)) for word in words))
    monkeypatch.setattr("weightcache_daemon.native.vllm.find_spec", lambda _: has_flashinfer)
    assert here.call("tunes", here.daemon_words(), capability, has_flashinfer) == tunes
    assert (here.ours.skips_tuning(capability) is None) == tunes


@only_vllm
@pytest.mark.parametrize("words", [[], ["--kernel-config.enable_flashinfer_autotune=false"]])
def test_autotuning_can_be_turned_off_and_the_engine_still_hits(name, wheel, node, words):
    here = node(*words, autotune=False)
    assert here.call("tunes", here.daemon_words(), 90, True) is False
    assert_agree(name, here.daemon(), here.engine(), wheel)
