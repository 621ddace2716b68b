"""What the wheels make of our command lines."""

import json
import re
import shutil
import sys

import pytest

from tests.support import wheels
from tests.support.wheel_nodes import (
    LEADER,
    WHEEL_MARKS,
    assert_agree,
    both,
    column,
    only_vllm,
)
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import DRAFT, NATIVE
from weightcache_daemon.native.base import RENDEZVOUS_PORT
from weightcache_daemon.native.vllm import SEED_PORT

pytestmark = WHEEL_MARKS

COMMIT = "c0ffee" + "0" * 34
SIZES = {
    "vllm": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "sglang": ("tp_size", "pp_size", "dp_size"),
}
MODEL_FIELD = {"vllm": "model", "sglang": "model_path"}


@pytest.mark.parametrize(
    ("name", "transport", "theirs"),
    [
        ("vllm", "vmm", "vmm_ipc"),
        ("vllm", "ipc", "torch_ipc"),
        ("sglang", "vmm", "vmm_fd"),
        ("sglang", "ipc", "torch_ipc"),
    ],
)
def test_one_gpu(name, wheel, node, model, transport, theirs):
    here = node(transport=transport)
    daemon, engine = here.daemon(), here.engine()
    assert (column(daemon, "transport"), column(daemon, "gpu")) == ([theirs], [0])
    assert daemon["parsed"][MODEL_FIELD[name]] == engine["parsed"][MODEL_FIELD[name]] == str(model)
    assert_agree(name, daemon, engine, wheel)
    if name == "vllm":
        assert (engine["parsed"]["load_format"], engine["fallback"]) == ("ipc_cache", False)
    else:
        assert (engine["parsed"]["weight_cache_mode"], engine["parsed"]["weight_cache_transport"]) == (
            "client",
            "auto",
        )
        assert daemon["parsed"]["timeout"] == daemon["parsed"]["weight_cache_timeout"] == 600


@pytest.mark.parametrize(
    ("name", "words", "sizes", "others"),
    [
        ("vllm", "-tp 2", (2, 1, 1), {}),
        ("vllm", "--tensor_parallel_size=2 -pp 2", (2, 2, 1), {}),
        ("vllm", "-tp 2 -dp 2 -ep", (2, 1, 2), {"enable_expert_parallel": True}),
        ("sglang", "--tp 2", (2, 1, 1), {}),
        ("sglang", "--tp-size=2 --pp-size 2", (2, 2, 1), {}),
        ("sglang", "--tp=4 --ep 4", (4, 1, 1), {"ep_size": 4}),
        ("sglang", "--tensor-parallel-size 4 --attn-dp-size 2", (4, 1, 1), {"attn_dp_size": 2}),
    ],
)
def test_parallel_sizes_pass_through_and_the_engine_inherits_them(name, wheel, node, words, sizes, others):
    here = node(*words.split())
    daemon, engine = here.daemon(), here.engine()
    assert dict(zip(SIZES[name], sizes, strict=True)).items() | others.items() <= {
        (field, value) for field, value in daemon["parsed"].items() if isinstance(value, int)
    }
    assert column(daemon, "rank") == column(daemon, "gpu") == [*range(len(here.ours.launch.gpus))]
    assert_agree(name, daemon, engine, wheel)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vllm", "-tp 4"),
        ("vllm", "-tp 2 -pp 2"),
        ("vllm", "-dp 4 -ep"),
        ("vllm", "-tp 2 -dp 2 -ep"),
        ("sglang", "--tp 4"),
        ("sglang", "--tp 2 --pp-size 2"),
    ],
)
def test_two_nodes_share_out_the_ranks_and_meet_at_the_leader(node, words):
    daemons = [node(*words.split(), nodes=2, rank=rank).daemon() for rank in range(2)]
    assert [column(each, "rank") for each in daemons] == [[0, 1], [2, 3]]
    for daemon in daemons:
        assert column(daemon, "gpu") == [0, 1]
        assert column(daemon, "rendezvous") == [f"tcp://{LEADER}:{RENDEZVOUS_PORT}"] * 2


@only_vllm
def test_copies_that_each_span_nodes(node):
    daemon = node("-tp=4", "-dp=2", "-ep", nodes=4, rank=3).daemon()
    assert column(daemon, "rank") == [6, 7]
    assert column(daemon, "rendezvous") == [f"tcp://{LEADER}:{RENDEZVOUS_PORT}"] * 2


@both
def test_a_leader_with_an_ipv6_address(node):
    daemon = node("--tensor-parallel-size=2", nodes=2, rank=1, leader_host="::1").daemon()
    assert column(daemon, "rendezvous") == [f"tcp://[::1]:{RENDEZVOUS_PORT}"]


@pytest.mark.parametrize(
    ("name", "own"),
    [("vllm", ["--headless", f"--master-addr={LEADER}"]), ("sglang", [f"--dist-init-addr={LEADER}:5000"])],
)
def test_the_engine_of_a_second_node_keeps_its_own_place(name, node, own):
    engine = node("--tensor-parallel-size=4", nodes=2, rank=1).engine("--nnodes=2", "--node-rank=1", *own)
    assert [engine["parsed"][field] for field in (SIZES[name][0], "nnodes", "node_rank")] == [4, 2, 1]


@only_vllm
@pytest.mark.parametrize(("method", "is_held"), [("eagle", True), ("draft_model", False), ("ngram", False)])
def test_the_daemon_holds_the_drafts_that_we_say(node, draft, method, is_held):
    config = {
        "method": method,
        "num_speculative_tokens": 2,
        **({"model": str(draft)} if method != "ngram" else {}),
    }
    flag = f"{DRAFT}={json.dumps(config)}"
    here = node("-tp=2", flag, nodes=2)
    daemon = here.daemon()
    assert bool(matching.cached_draft(here.ours.options)) == is_held
    assert column(daemon, "is_draft") == [False, *[True] * is_held]
    ports = [int(each.rpartition(":")[2]) for each in column(daemon, "rendezvous")]
    assert ports == [RENDEZVOUS_PORT, *[RENDEZVOUS_PORT + 1] * is_held]
    engine = here.engine(flag)
    assert (engine["parsed"]["speculative_config"], engine["key"]) == (config, daemon["ranks"][0]["key"])


@only_vllm
@pytest.mark.parametrize("hosts", [[], [LEADER]])
def test_seeding(node, hosts):
    daemon = node("-tp=2", seed_token=b"secret", seed_hosts=hosts).daemon()
    for rank, seeding in enumerate(column(daemon, "seeding")):
        assert seeding["listen"] == ["0.0.0.0", SEED_PORT + rank]
        assert seeding["source"] == ([LEADER, SEED_PORT + rank] if hosts else None)
        assert re.fullmatch("[0-9a-f]{64}", seeding["token"])
        assert not seeding["seed_weights"]  # tables and compile caches alone
    assert len(daemon["ranks"]) == 2


@both
def test_a_hub_model_goes_by_its_name_and_commit(name, wheel, node, model, home):
    snapshot = home / f".cache/huggingface/hub/models--org--small/snapshots/{COMMIT}"
    shutil.copytree(model, snapshot, dirs_exist_ok=True)
    here = node()
    here.ours.launch.source.names[:] = ["org/small"]
    here.ours.launch.source.revisions[:] = ["main", COMMIT]
    daemon, engine = here.daemon(), here.engine("--revision", "main", program=[name, "serve", "org/small"])
    for each in (daemon, engine):
        assert (each["parsed"][MODEL_FIELD[name]], each["parsed"]["revision"]) == ("org/small", COMMIT)
    assert_agree(name, daemon, engine, wheel)


@pytest.mark.parametrize(
    ("name", "module"), [(name, module) for name, each in NATIVE.items() for module in each.modules]
)
def test_each_module_serves_and_a_copy_keeps_its_name(name, wheel, node, model, tmp_path, module):
    copy, here = shutil.copytree(model, tmp_path / "copy"), node()
    engine = here.engine(program=[sys.executable, "-m", module, "--model", copy])
    assert engine["parsed"][MODEL_FIELD[name]] == str(model)
    assert engine["parsed"]["served_model_name"] in (str(copy), [str(copy)])
    assert engine["parsed"]["tokenizer" if name == "vllm" else "tokenizer_path"] == str(copy)
    assert engine["parsed"]["port"] == NATIVE[name].port


@both
def test_our_flags_win_over_a_config_file(name, node, model, tmp_path):
    (tmp_path / "config.yaml").write_text("tensor-parallel-size: 2\nport: 1234\nload-format: safetensors\n")
    parsed = node("--tensor-parallel-size=2").engine("--config", tmp_path / "config.yaml")["parsed"]
    assert (parsed[SIZES[name][0]], parsed["port"], parsed[MODEL_FIELD[name]]) == (2, 1234, str(model))
    assert parsed["load_format"] == "ipc_cache" if name == "vllm" else parsed["weight_cache_mode"] == "client"


@both
def test_the_flags_of_the_gpu_tests_are_known(name, node):
    parsed = node().engine(*wheels.FRUGAL[name])["parsed"]
    assert parsed["enforce_eager" if name == "vllm" else "disable_radix_cache"] is True
