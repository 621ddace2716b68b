"""Our command lines and tables, held to the official vLLM and SGLang wheels. No GPU is used.

Each command goes through the wheel's own entry point, parser and checks, up to where it would load weights.
The stand-ins for GPUs, kernels and weights are in inside/.
"""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import transformers

from tests.support import wheels
from tests.support.processes import children_of, eventually, is_running
from tests.support.stand_in_engines.engines import vllm_socket
from tests.support.wheel_nodes import LEADER, SHAPE, Node, await_serving, has_ended, save_model
from tests.support.wheels import WheelError
from weightcache import caches
from weightcache.errors import CacheMissError, SettingsError
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import DRAFT, NATIVE
from weightcache.protocol.command_lines.options import Options
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.native import folders
from weightcache_daemon.native.base import RENDEZVOUS_PORT
from weightcache_daemon.native.engines import ENGINES
from weightcache_daemon.native.vllm import SEED_PORT

# The first test of an engine may install it.
pytestmark = [pytest.mark.timeout(1800), pytest.mark.xdist_group("wheels")]
only_vllm = pytest.mark.parametrize("name", ["vllm"])
only_sglang = pytest.mark.parametrize("name", ["sglang"])
both = pytest.mark.parametrize("name", NATIVE)

COMMIT = "c0ffee" + "0" * 34
SIZES = {
    "vllm": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "sglang": ("tp_size", "pp_size", "dp_size"),
}
MODEL_FIELD = {"vllm": "model", "sglang": "model_path"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def open_wheel(request, home):
    opened = {}
    with ExitStack() as stack:

        def get(name):
            if not wheels.installed(name):
                if not request.config.getoption("install_engines"):
                    pytest.skip(f"needs {name}'s wheel; run `make test-engines`")
                wheels.install(name)
            if name not in opened:
                opened[name] = stack.enter_context(closing(wheels.Wheel(name, home)))
            return opened[name]

        yield get


@pytest.fixture
def wheel(open_wheel, name):
    return open_wheel(name)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def draft(tmp_path):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1, **SHAPE)
    return save_model(tmp_path / "draft", config)


@pytest.fixture
def node(wheel, model, socket_dir, cache_dir):
    return lambda *words, model=model, **options: Node(
        wheel, model, SocketDir(socket_dir), cache_dir, words, **options
    )


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture
def start(socket_dir, hold):
    """Starts a node's daemon, and returns its id."""

    def kill(group):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    with ExitStack() as stack:

        def run(here):
            stack.enter_context(folders.fresh(SocketDir(socket_dir), here.ours))
            pid = here.call("start_daemon", here.daemon_words(), hold)
            stack.callback(kill, pid)
            return pid

        yield run


def column(daemon, field):
    return [rank[field] for rank in daemon["ranks"]]


def assert_agree(name, daemon, engine, wheel):
    """On every flag that shapes the weights, and for vLLM on the very key and socket."""
    table = wheel.call("flags", "engine")
    fields = [table[flag]["field"] for flag in NATIVE[name].shaping]
    assert {each: engine["parsed"][each] for each in fields} == {
        each: daemon["parsed"][each] for each in fields
    }
    if name == "vllm":
        assert (engine["key"], engine["socket"]) == (daemon["ranks"][0]["key"], daemon["ranks"][0]["socket"])


# Command lines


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


# Tables


def field_of(table, flag):
    """As argparse finds it, which takes any start that is not ambiguous."""
    (field,) = (
        {table[flag]["field"]}
        if flag in table
        else {each["field"] for spelling, each in table.items() if spelling.startswith(flag)}
    )
    return field


@both
def test_aliases_mean_what_we_say_and_none_is_missing(name, wheel):
    dialect, table = NATIVE[name], wheel.call("flags", "engine")
    for alias, flag in dialect.aliases.items():
        assert field_of(table, alias) == table[flag]["field"], alias
    read = {*dialect.shaping, *dialect.unsupported, *dialect.aliases.values(), "--model", "--revision"}
    for flag in read | {"--host", "--port", "--nnodes", "--node-rank", "--served-model-name"}:
        for spelling in table[flag]["spellings"]:
            assert Options.parse(dialect, [spelling]).get(flag) is not None, spelling


@only_vllm
def test_disable_is_the_opposite_of_enable(name, wheel):
    flag, opposite = "--enable-expert-parallel", "--disable-expert-parallel"
    assert opposite in wheel.call("flags", "engine")[flag]["spellings"]
    assert Options.parse(NATIVE[name], [opposite]).get(flag) == "false"


@both
@pytest.mark.parametrize("role", ["daemon", "engine"])
def test_shaping_flags_have_the_defaults_that_we_say(name, wheel, node, role):
    table, parsed = wheel.call("flags", role), getattr(node(), role)()["parsed"]
    for flag, ours in NATIVE[name].shaping.items():
        default = table[flag]["default"]
        if default is None and ours:  # left for a later step to settle
            default = parsed[table[flag]["field"]]
        assert ours == ("" if default in (None, []) else json.dumps(default).strip('"')), flag


@both
def test_the_keeper_owns_every_flag_that_it_sets(name, wheel, node):
    here = node("--tensor-parallel-size=2", "--data-parallel-size=1", nodes=2, seed_token=b"secret")
    commands = [here.daemon_words()]
    if name == "vllm":
        commands.append(node("-dp=2", nodes=2).daemon_words())
    ours = {word for words in commands for word in words if word.startswith("--")}
    for word in ours - {word for word in ours if word.partition("=")[0] in NATIVE[name].shaping}:
        with pytest.raises(SettingsError, match="the keeper chooses"):
            node(word)
    table = wheel.call("flags", "daemon")
    for start in ENGINES[name].OWN_FLAGS:
        assert any(flag.startswith(start) for flag in table), start


# What each engine compares with its daemon: by the flag that sets it, or else by what does.
KEYS = {
    "vllm": {
        "--tensor-parallel-size": "tp_size",
        "--pipeline-parallel-size": "pp_size",
        "--data-parallel-size": "dp_size",
        "--dtype": "dtype",
        "--enable-expert-parallel": "enable_expert_parallel",
        "--expert-placement-strategy": "expert_placement_strategy",
        "--quantization": "quantization",
        "--quantization-config": "quant_config_hash",
        "--kv-cache-dtype": "kv_cache_dtype",
        "--kv-cache-dtype-skip-layers": "kv_cache_dtype_skip_layers",
        "--moe-backend": "moe_backend",
        "--linear-backend": "linear_backend",
        "--language-model-only": "language_model_only",
        "--mm-encoder-only": "mm_encoder_only",
        "--hf-overrides": "model_arch rope_parameters_hash",
        "--engram-config": "engram_cpu_offload engram_dp_shared_memory engram_embedding_across_dp",
        "the model": "checkpoint revision is_draft",
        "the rank": "tp_rank pp_rank dp_rank",
        "the image": "vllm_version",
        "--limit-mm-per-prompt": "mm_disabled_modalities",
        "a part of a flag": "linear_backend_per_quant indexer_kv_dtype",
    },
    "sglang": {
        "--tensor-parallel-size": "tp_size",
        "--pipeline-parallel-size": "pp_size",
        "--data-parallel-size": "dp_size",
        "--dtype": "dtype",
        "--expert-parallel-size": "ep_size",
        "--attn-dp-size": "attn_dp_size",
        "--attn-cp-size": "attn_cp_size moe_cp_size",
        "--dcp-size": "attn_dcp_size",
        "--moe-dp-size": "moe_dp_size",
        "--moe-dense-tp-size": "moe_dense_tp_size",
        "--enable-dp-lm-head": "enable_dp_lm_head",
        "--enable-fp32-lm-head": "enable_fp32_lm_head",
        "--quantization": "quant_method",
        "--ep-num-redundant-experts": "ep_num_redundant_experts",
        "--init-expert-location": "init_expert_location expert_placement",
        "--moe-a2a-backend": "moe_a2a_backend",
        "--moe-runner-backend": "moe_runner_backend flashinfer_cutedsl_swap_ab rocm_moe_weight_layout",
        "--fp4-gemm-backend": "fp4_gemm_runner_backend",
        "--fp8-gemm-backend": "fp8_gemm_runner_backend",
        "--bf16-gemm-backend": "bf16_gemm_backend",
        "--json-model-override-args": "hf_config_hash",
        "--model-impl": "model_class",
        "--base-gpu-id": "",  # these two choose the socket
        "--gpu-id-step": "",
        "the model": "checkpoint_id model_arch quant_config_hash quant_files_hash weight_files",
        "the rank": "tp_rank pp_rank moe_dp_rank moe_ep_rank",
        "the image": "platform device_capability torch_version code_versions snapshot_revision",
        "a variable": "pp_layer_partition",
        "what is refused": "role draft_model_idx enable_eplb",
    },
}


@both
def test_the_shaping_flags_cover_all_that_the_engine_compares(name, wheel):
    assert sorted(wheel.call("key_fields")) == sorted(" ".join(KEYS[name].values()).split())
    assert {flag for flag in KEYS[name] if flag.startswith("--")} == NATIVE[name].shaping.keys()


@only_vllm
@pytest.mark.parametrize(
    "flag",
    [
        "--dtype=float16",
        "--kv-cache-dtype=fp8",
        "--kv-cache-dtype-skip-layers=0",
        "--expert-placement-strategy=round_robin",
        "--moe-backend=triton",
        "--linear-backend=triton",
        '--hf-overrides={"max_position_embeddings": 1024}',
    ],
)
def test_a_flag_that_we_call_a_miss_changes_vllms_key(node, flag):
    plain = node()
    with pytest.raises(CacheMissError):
        plain.engine_words(flag)
    held = plain.daemon()["ranks"][0]["key"]
    inherited = node(flag).engine()["key"]
    assert {field for field in held if held[field] != inherited[field]} <= {
        *KEYS["vllm"][flag.partition("=")[0]].split()
    }
    assert held != inherited


@pytest.mark.parametrize(
    ("name", "words", "text"),
    [
        ("vllm", "-tp 2 --enable-expert-parallel --enable-eplb", "does not support EPLB"),
        ("sglang", "--tp-size 2 --ep-size 2 --enable-eplb", "not supported together with --enable-eplb"),
        ("sglang", "--speculative-algorithm NGRAM", "not supported together with speculative"),
        ("sglang", "--elastic-ep-backend mooncake", "not supported together with elastic EP"),
        ("sglang", "--quantization w8a8_int8", "not verified for CUDA IPC"),
    ],
)
def test_the_engine_refuses_what_we_refuse_for_it(name, node, words, text):
    assert list(matching.unsupported(Options.parse(NATIVE[name], words.split())))
    with pytest.raises(WheelError, match=text):
        node().attach(*words.split())


@only_sglang
def test_sglangs_daemon_would_take_the_short_tp_for_a_rank(node):
    here = node()
    with pytest.raises(WheelError, match="one rank"):
        here.call("daemon", [*here.daemon_words(), "--tp", "2"])


@only_sglang
def test_sglangs_daemon_would_load_one_copy_of_several(node):
    here = node()
    assert column(here.call("daemon", [*here.daemon_words(), "--dp-size=2"]), "gpu") == [0]
    with pytest.raises(SettingsError, match="loads one copy"):
        node("--dp-size=2")


# Files and variables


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


# The engines' own daemons and loaders, running with a stand-in for the weights


@both
def test_a_daemon_serves_once_every_rank_has_loaded_and_until_one_dies(name, node, start, hold, socket_dir):
    hold.touch()
    here = node("--tensor-parallel-size=2")
    pid = start(here)
    eventually(lambda: len(children_of(pid)) == 2 and here.serves() is not None)
    assert (here.serves(), os.listdir(here.ours.folder)) == (False, [])
    hold.unlink()
    await_serving(here, pid)

    ranks = children_of(pid)
    os.kill(ranks[0], signal.SIGKILL)
    eventually(lambda: has_ended(ranks[0]))
    assert not here.serves()
    eventually(lambda: not any(map(is_running, [pid, *ranks])))
    assert any(here.ours.folder.glob("*.sock"))  # the killed rank's stays
    folders.clear(SocketDir(socket_dir))
    assert not here.ours.folder.exists()


@both
def test_an_engine_attaches_only_with_the_daemons_uid_and_settings(node, start):
    here = node()
    await_serving(here, start(here))
    assert here.attach() == "daemon"
    with pytest.raises(WheelError, match=r"owned by (the current|this) user"):
        here.attach(uid=os.getuid() + 1)
    with pytest.raises(WheelError, match=r"mismatch.*dtype"):
        here.attach("--dtype=float16")


@both
def test_the_engine_cannot_tell_a_fine_tune_but_our_folder_can(node, start, model):
    old = node()
    await_serving(old, start(old))
    words = old.engine_words()
    save_model(model, value=1.0)
    assert old.call("attach", words, os.getuid()) == "daemon"
    assert node().ours.folder != old.ours.folder


@only_vllm
def test_vllm_reads_the_disk_only_when_asked_to(node):
    here = node()
    with pytest.raises(WheelError, match="did not become ready"):
        here.attach()
    assert here.attach(fallback=True) == "disk"


@only_sglang
def test_sglang_reads_the_disk_with_no_socket_and_fails_on_a_stale_one(node, start):
    here = node()
    assert here.attach() == "disk"  # which is why the launcher stops an engine that loses its daemon early
    pid = start(here)
    await_serving(here, pid)
    (rank,) = children_of(pid)
    os.killpg(pid, signal.SIGKILL)
    eventually(lambda: not is_running(rank))
    assert (len(list(here.ours.folder.glob("*.ready"))), here.serves()) == (1, False)
    with pytest.raises(WheelError, match="refused the connection"):
        here.attach()
