"""What the wheel makes of our command lines."""

import shutil
import sys

import pytest

from tests.support import wheels
from tests.support.wheel_nodes import LEADER, WHEEL_MARKS, assert_agree, column
from weightcache.protocol.command_lines.dialects import SGLANG
from weightcache_daemon.native.base import RENDEZVOUS_PORT

pytestmark = WHEEL_MARKS

COMMIT = "c0ffee" + "0" * 34
SIZES = ("tp_size", "pp_size", "dp_size")


@pytest.mark.parametrize(
    ("transport", "theirs"),
    [
        ("vmm", "vmm_fd"),
        ("ipc", "torch_ipc"),
    ],
)
def test_one_gpu(wheel, node, model, transport, theirs):
    here = node(transport=transport)
    daemon, engine = here.daemon(), here.engine()
    assert (column(daemon, "transport"), column(daemon, "gpu")) == ([theirs], [0])
    assert daemon["parsed"]["model_path"] == engine["parsed"]["model_path"] == str(model)
    assert_agree(daemon, engine, wheel)
    assert (engine["parsed"]["weight_cache_mode"], engine["parsed"]["weight_cache_transport"]) == (
        "client",
        "auto",
    )
    assert daemon["parsed"]["timeout"] == daemon["parsed"]["weight_cache_timeout"] == 600


@pytest.mark.parametrize(
    ("words", "sizes", "others"),
    [
        ("--tp 2", (2, 1, 1), {}),
        ("--tp-size=2 --pp-size 2", (2, 2, 1), {}),
        ("--tp=4 --ep 4", (4, 1, 1), {"ep_size": 4}),
        ("--tensor-parallel-size 4 --attn-dp-size 2", (4, 1, 1), {"attn_dp_size": 2}),
    ],
)
def test_parallel_sizes_pass_through_and_the_engine_inherits_them(wheel, node, words, sizes, others):
    here = node(*words.split())
    daemon, engine = here.daemon(), here.engine()
    assert dict(zip(SIZES, sizes, strict=True)).items() | others.items() <= {
        (field, value) for field, value in daemon["parsed"].items() if isinstance(value, int)
    }
    assert column(daemon, "rank") == column(daemon, "gpu") == [*range(len(here.ours.launch.gpus))]
    assert_agree(daemon, engine, wheel)


@pytest.mark.parametrize("words", ["--tp 4", "--tp 2 --pp-size 2"])
def test_two_nodes_share_out_the_ranks_and_meet_at_the_leader(node, words):
    daemons = [node(*words.split(), nodes=2, rank=rank).daemon() for rank in range(2)]
    assert [column(each, "rank") for each in daemons] == [[0, 1], [2, 3]]
    for daemon in daemons:
        assert column(daemon, "gpu") == [0, 1]
        assert column(daemon, "rendezvous") == [f"tcp://{LEADER}:{RENDEZVOUS_PORT}"] * 2


def test_a_leader_with_an_ipv6_address(node):
    daemon = node("--tensor-parallel-size=2", nodes=2, rank=1, leader_host="::1").daemon()
    assert column(daemon, "rendezvous") == [f"tcp://[::1]:{RENDEZVOUS_PORT}"]


def test_the_engine_of_a_second_node_keeps_its_own_place(node):
    engine = node("--tensor-parallel-size=4", nodes=2, rank=1).engine(
        "--nnodes=2", "--node-rank=1", f"--dist-init-addr={LEADER}:5000"
    )
    assert [engine["parsed"][field] for field in (SIZES[0], "nnodes", "node_rank")] == [4, 2, 1]


def test_a_hub_model_goes_by_its_name_and_commit(wheel, node, model, home):
    snapshot = home / f".cache/huggingface/hub/models--org--small/snapshots/{COMMIT}"
    shutil.copytree(model, snapshot, dirs_exist_ok=True)
    here = node()
    here.ours.launch.source.names[:] = ["org/small"]
    here.ours.launch.source.revisions[:] = ["main", COMMIT]
    daemon, engine = (
        here.daemon(),
        here.engine("--revision", "main", program=["sglang", "serve", "org/small"]),
    )
    for each in (daemon, engine):
        assert (each["parsed"]["model_path"], each["parsed"]["revision"]) == ("org/small", COMMIT)
    assert_agree(daemon, engine, wheel)


@pytest.mark.parametrize("module", SGLANG.modules)
def test_each_module_serves_and_a_copy_keeps_its_name(wheel, node, model, tmp_path, module):
    copy, here = shutil.copytree(model, tmp_path / "copy"), node()
    engine = here.engine(program=[sys.executable, "-m", module, "--model", copy])
    assert engine["parsed"]["model_path"] == str(model)
    assert engine["parsed"]["served_model_name"] in (str(copy), [str(copy)])
    assert engine["parsed"]["tokenizer_path"] == str(copy)
    assert engine["parsed"]["port"] == SGLANG.port


def test_our_flags_win_over_a_config_file(node, model, tmp_path):
    (tmp_path / "config.yaml").write_text("tensor-parallel-size: 2\nport: 1234\nload-format: safetensors\n")
    parsed = node("--tensor-parallel-size=2").engine("--config", tmp_path / "config.yaml")["parsed"]
    assert (parsed[SIZES[0]], parsed["port"], parsed["model_path"]) == (2, 1234, str(model))
    assert parsed["weight_cache_mode"] == "client"


def test_the_flags_of_the_gpu_tests_are_known(node):
    parsed = node().engine(*wheels.FRUGAL)["parsed"]
    assert parsed["disable_radix_cache"] is True
