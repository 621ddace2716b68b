"""Real keepers and launchers, with a scripted stand-in for vLLM and SGLang."""

import json
import os
import shutil
import signal
import socket
import socketserver
import threading
from contextlib import ExitStack
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import pytest

import weightcache
from tests.support.hub import stand_in_hub
from tests.support.native import GPUS, Machine, write_model
from tests.support.processes import (
    assert_one_line_failure,
    cli,
    eventually,
    free_address,
    http_get,
    is_running,
)
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket
from weightcache.protocol.status import condition
from weightcache_daemon.probing import unix_http_status

EAGLE = '--speculative-config={"method": "eagle", "model": "org/draft"}'


@pytest.fixture
def make(tmp_path, socket_dir):
    with ExitStack() as stack:
        yield lambda engine, name="a", **versions: Machine(
            tmp_path / name, socket_dir / name, stack, engine, **versions
        )


@pytest.fixture(params=["vllm", "sglang"])
def machine(request, make):
    return make(request.param)


@pytest.fixture
def vllm(make):
    return make("vllm")


def verdict(keeper, kind):
    found = condition(keeper.status(), kind)
    return found.status, found.reason


def tallies(keeper):
    return {each.result: each.count for each in keeper.status().tallies}


def test_an_engine_waits_for_the_daemon_and_attaches_with_its_settings(machine):
    machine.set("hold-load")
    engine = machine.launch("--dtype", "bfloat16")
    web = free_address()
    keeper = machine.serve("--tensor-parallel", 2, "--http-address", web)
    eventually(lambda: len(machine.running("rank")) == 2)
    assert (keeper.status().stage, http_get(web, "/health")[0], machine.records("engine")) == (
        "Loading",
        503,
        [],
    )

    machine.unset("hold-load")
    assert engine.weights() == b"base"
    assert "--tensor-parallel-size=2" in engine.answer()["words"]
    eventually(lambda: tallies(keeper) == {"hit": 1})
    status = keeper.status()
    assert (status.leases, status.config.transport, status.config.gpus) == (1, "vmm", GPUS)
    assert [(each.key.rank, each.device) for each in status.shards] == [*enumerate(GPUS)]
    assert "weightcache_ready 1.0" in http_get(web, "/metrics")[1]

    engine.process.terminate()
    assert engine.finished()[0] == 0
    assert machine.launch().weights() == b"base"
    assert len(machine.records("daemon")) == 1


def test_daemon_and_engine_share_cache_folders_that_outlive_them(machine, cache_dir):
    machine.serve().ready()
    machine.launch().answer()
    own = {"vllm": "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "sglang": "SGLANG_CACHE_DIR"}[machine.engine]
    daemon, engine = (machine.records(kind)[0]["environment"] for kind in ("daemon", "engine"))
    for name in (own, "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"):
        assert daemon[name] == engine[name]
        assert daemon[name].startswith(str(cache_dir))


def test_a_fine_tune_of_the_same_shape_is_never_served_the_old_weights(machine, tmp_path):
    keeper = machine.serve().ready()
    old = machine.launch()
    assert old.weights() == b"base"
    (before,) = (each for each in machine.folder.iterdir() if each.is_dir())

    code, said = machine.launch(model=write_model(tmp_path / "tuned", b"tune")).finished()
    assert (code, "has other weights" in said) == (1, True)

    write_model(machine.model, b"tune")
    assert machine.launch().weights() == b"tune"
    (after,) = (each for each in machine.folder.iterdir() if each.is_dir())
    assert after != before
    assert [each.digest[:12] for each in keeper.status().shards if not each.retired] == [after.name]
    assert old.weights() == b"base"


def test_a_copy_or_a_touch_costs_no_load(machine, tmp_path):
    machine.serve().ready()
    copy = shutil.copytree(machine.model, tmp_path / "copy")
    words = machine.launch(model=copy).answer()["words"]
    assert words[0].endswith(str(machine.model))  # SGLang compares paths
    tokenizer = {"vllm": "--tokenizer", "sglang": "--tokenizer-path"}[machine.engine]
    assert {f"--served-model-name={copy}", f"{tokenizer}={copy}"} < {*words}
    (copy / "config.json").write_text('{"torch_dtype": "bfloat16", "rope_theta": 1}')
    assert "another config" in machine.launch(model=copy).finished()[1]
    write_model(machine.model)
    assert machine.launch().weights() == b"base"
    assert len(machine.records("daemon")) == 1


def test_a_half_written_model_holds_new_engines_back_and_keeps_the_daemon(vllm):
    keeper = vllm.serve().ready()
    (vllm.model / "model.safetensors").write_bytes(b"cut")
    engine = vllm.launch()
    eventually(lambda: verdict(keeper, "Ready") == (False, "InvalidModel"))
    assert (len(vllm.running("daemon")), vllm.records("engine")) == (1, [])
    write_model(vllm.model, b"next")
    assert engine.weights() == b"next"


def test_a_folder_that_goes_is_not_taken_for_a_hub_name(vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team").mkdir()
    own = write_model(tmp_path / "team/model")
    with stand_in_hub(tmp_path) as offer:
        write_model(offer.folder, b"hubs")
        keeper = vllm.serve(model="team/model").ready()
        (own / "model.safetensors").write_bytes(b"cut")
        vllm.launch(model=own)
        eventually(lambda: verdict(keeper, "Ready") == (False, "InvalidModel"))
        shutil.rmtree(own)
        eventually(lambda: offer.sent or verdict(keeper, "Ready") == (False, "ModelNotFound"))
        assert offer.sent == 0


def test_every_file_that_an_engine_might_read_is_in_the_key(vllm, tmp_path):
    def consolidate(weights):
        (write_model(tmp_path / "other", weights) / "model.safetensors").rename(
            vllm.model / "consolidated.safetensors"
        )

    consolidate(b"base")
    keeper = vllm.serve().ready()
    digests = []
    for change in (
        lambda: None,
        lambda: consolidate(b"tune"),
        (vllm.model / "consolidated.safetensors").unlink,
    ):
        change()
        vllm.launch().weights()
        digests += [each.digest for each in keeper.status().shards if not each.retired]
    assert len(set(digests)) == len(vllm.records("daemon")) == 3


@pytest.mark.parametrize("victim", ["rank", "daemon", "guard"])
def test_one_death_ends_every_rank_and_all_start_again(machine, victim):
    keeper = machine.serve("--tensor-parallel", 2).ready()
    engine = machine.launch()
    engine.answer()
    eventually(lambda: tallies(keeper))
    old = [*machine.running("daemon"), *machine.running("rank")]
    os.kill((keeper.children() if victim == "guard" else machine.running(victim))[-1], signal.SIGKILL)
    eventually(lambda: len(machine.records("rank")) == 4)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in old)  # nor as zombies
    keeper.ready()
    assert machine.launch().weights() == engine.weights() == b"base"


def test_a_killed_keeper_leaves_no_rank_and_its_successor_clears_the_stale_files(machine):
    keeper = machine.serve("--tensor-parallel", 2).ready()
    engine = machine.launch()
    eventually(lambda: tallies(keeper))
    keeper.stop(signal.SIGKILL)
    eventually(lambda: not machine.running("rank") and not machine.running("daemon"))
    assert len(list(machine.folder.glob("*/*.sock"))) == 2

    machine.set("hold-load")
    keeper = machine.serve("--tensor-parallel", 2)
    eventually(lambda: len(machine.running("rank")) == 2 and keeper.status().leases == 1)
    assert (keeper.status().ready, list(machine.folder.glob("*/*"))) == (False, [])
    machine.unset("hold-load")
    assert machine.launch().weights() == engine.weights() == b"base"


def serving(machine, keeper, count):
    engines = []
    for index in range(count):
        engines.append(machine.launch())
        eventually(lambda hits=index + 1: tallies(keeper).get("hit") == hits)
    return engines


def test_engines_stop_in_order_and_only_until_a_second_copy_fits(vllm):
    keeper = vllm.serve().ready()
    first, second, third = serving(vllm, keeper, 3)
    pids = vllm.running("engine")
    vllm.set("room", "1")
    vllm.set("hold-stop")
    os.kill(vllm.running("rank")[0], signal.SIGKILL)
    eventually(lambda: keeper.status().stage == "MakingRoom")
    assert len(vllm.records("daemon")) == 1
    vllm.unset("hold-stop")
    keeper.ready()
    assert [each["pid"] for each in vllm.records("stopped")] == pids[:2]
    assert [each.finished()[0] for each in (first, second)] == [75, 75]
    assert third.weights() == b"base"


def test_a_load_that_fails_beside_an_old_engine_is_tried_without_it(vllm):
    keeper = vllm.serve().ready()
    (engine,) = serving(vllm, keeper, 1)
    vllm.set("fail-load", "CUDA out of memory")
    vllm.set("hold-stop")
    os.kill(vllm.running("daemon")[0], signal.SIGKILL)
    eventually(lambda: keeper.status().stage == "MakingRoom")
    vllm.unset("fail-load")
    vllm.unset("hold-stop")
    keeper.ready()
    assert engine.finished()[0] == 75


def test_a_load_that_fails_for_another_reason_costs_no_engine(vllm):
    keeper = vllm.serve().ready()
    (engine,) = serving(vllm, keeper, 1)
    vllm.set("fail-load", "cannot reach the hub")
    os.kill(vllm.running("daemon")[0], signal.SIGKILL)
    assert_one_line_failure(keeper.finished(), "DaemonFailed", "cannot reach the hub")
    assert engine.weights() == b"base"


def test_an_engine_whose_daemon_dies_while_it_starts_is_not_left_to_read_the_disk(make):
    machine = make("sglang")
    machine.serve().ready()
    machine.set("hold-attach")
    engine = machine.launch()
    eventually(lambda: machine.records("engine"))
    os.kill(machine.running("rank")[0], signal.SIGKILL)
    code, said = engine.finished()
    assert (code, "its daemon went while it started" in said) == (75, True)


@pytest.mark.parametrize(
    ("words", "env", "text"),
    [
        (["--dtype=half"], {}, "--dtype half and the cache bfloat16"),
        (["--tensor-parallel-size", "2"], {}, "--tensor-parallel-size 2 and the cache 1"),
        (["--node-rank=1"], {}, "--node-rank 1 and this node's daemon 0"),
        ([], {"NVIDIA_VISIBLE_DEVICES": GPUS[1]}, f"the weights are on {GPUS[0]}"),
    ],
)
def test_a_miss_starts_nothing_unless_a_fallback_is_asked_for(machine, words, env, text):
    keeper = machine.serve().ready()
    code, said = machine.launch(*words, **env).finished()
    assert (code, text in said, machine.records("engine")) == (1, True, [])
    assert machine.launch(*words, WEIGHTCACHE_FALLBACK="1", **env).answer()["from"] == "disk"
    assert tallies(keeper) == {"miss": 2, "fallback": 1}


def test_vllms_own_fallback_is_off_unless_asked_for(vllm):
    vllm.serve().ready()
    for words, wanted in [([], False), (["--model-loader-extra-config.fallback", "true"], True)]:
        flag, _, value = vllm.launch(*words).answer()["words"][-1].partition("=")
        assert (flag, json.loads(value)["fallback"]) == ("--model-loader-extra-config", wanted)


def test_a_config_file_is_checked_too(vllm, tmp_path):
    vllm.serve().ready()
    (tmp_path / "vllm.yaml").write_text("tensor_parallel_size: 4\n")
    assert "--tensor-parallel-size 4" in vllm.launch("--config", tmp_path / "vllm.yaml").finished()[1]
    assert "as a YAML mapping" in vllm.launch("--config", tmp_path / "absent.yaml").finished()[1]


def test_with_no_keeper_the_launcher_gives_up_at_its_timeout(vllm):
    code, said = vllm.launch(own=["--timeout", 0.2]).finished()
    assert (code, "no keeper answers" in said) == (1, True)


def test_a_waiting_launcher_stops_when_it_is_told_to(vllm):
    vllm.set("hold-load")
    vllm.serve()
    engine = vllm.launch()
    assert "waiting for the daemon" in engine.process.stderr.readline()
    engine.process.terminate()
    assert engine.finished()[0] == 128 + signal.SIGTERM  # by a handler, which PID 1 needs


def test_an_engine_that_sees_every_gpu_is_left_with_its_daemons(vllm):
    vllm.serve(NVIDIA_VISIBLE_DEVICES=GPUS[1]).ready()
    for given, wanted in [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "4,6"}, "6")]:
        assert vllm.launch(**given).weights() == b"base"
        assert vllm.records("engine")[-1]["environment"]["CUDA_VISIBLE_DEVICES"] == wanted


def test_health_can_be_asked_over_a_unix_socket(socket_dir):
    path = str(socket_dir / "http")
    assert unix_http_status(path) is None
    with socketserver.UnixStreamServer(path, BaseHTTPRequestHandler) as server:
        server.get_request = lambda: (server.socket.accept()[0], ("local", 0))
        server.handle_error = lambda *_: None  # the probe does not wait for the body
        threading.Thread(target=server.handle_request).start()
        assert unix_http_status(path) == HTTPStatus.NOT_IMPLEMENTED


def test_the_started_port_opens_only_after_the_engines_own_warm_up(machine):
    machine.serve().ready()
    machine.set("hold-warm-up")
    port = int(free_address().rpartition(":")[2])
    engine = machine.launch(WEIGHTCACHE_STARTED_PORT=str(port))

    def listens(number):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", number)) == 0

    eventually(lambda: listens(int(engine.address.rpartition(":")[2])))
    assert not listens(port)
    machine.unset("hold-warm-up")
    eventually(lambda: listens(port))


@pytest.mark.parametrize(
    ("engine", "flags", "table", "tuned", "cleaned"),
    [
        ("vllm", [], '{"_metadata": {}, "gemm": 3}', (True, "Tuned"), True),
        ("vllm", [], '{"_metadata": {}}', (False, "NothingToTune"), True),
        ("vllm", ["--autotune=off"], "{}", (False, "Disabled"), True),
        ("vllm", [f"--engine-arg={EAGLE}"], '{"gemm": 3}', (False, "LeftToEngine"), True),
        ("sglang", [], "{}", (False, "LeftToEngine"), False),
    ],
)
def test_the_conditions_say_what_the_daemon_did(make, engine, flags, table, tuned, cleaned):
    machine = make(engine)
    machine.set("tune", table)
    keeper = machine.serve(*flags).ready()
    assert (verdict(keeper, "Autotuned"), verdict(keeper, "WorkspaceReleased")[0]) == (tuned, cleaned)
    keeper.stop()
    if not tuned[0] and tuned[1] != "Disabled":
        done = machine.serve(*flags, "--autotune=required").finished()
        assert_one_line_failure(done, tuned[1], "autotuning is required")


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.34.0"), ("sglang", "0.5.23")])
def test_a_version_with_no_descriptors_gets_ipc(make, engine, version):
    machine = make(engine, **{engine: version})
    assert_one_line_failure(machine.serve("--transport=vmm").finished(), "InvalidSettings", "no descriptor")
    assert machine.serve().ready().status().config.transport == "ipc"
    assert not any("vmm" in word for word in machine.records("daemon")[0]["words"])


@pytest.mark.parametrize(
    ("engine", "flags", "text"),
    [
        ("vllm", ["--engine-arg=--enable-eplb"], "does not support --enable-eplb"),
        (
            "vllm",
            ["--engine-arg=--weight_cache_socket_dir=/x"],
            "the keeper chooses --weight-cache-socket-dir",
        ),
        ("vllm", ["--engine-arg=-tp=4"], "need 4 GPUs on this node, and it has 2"),
        ("vllm", ["--engine-arg=-tp=many"], "takes a number"),
        ("vllm", ["--dtype=bfloat16", "--engine-arg=--dtype=half"], "--dtype is bfloat16, and --engine-arg"),
        (
            "sglang",
            ["--tensor-parallel=2", "--engine-arg=--tp=1"],
            "--tensor-parallel is 2, and --engine-arg",
        ),
        ("vllm", ["--trust-remote-code", "--engine-arg=--no-trust-remote-code"], "drop one of them"),
        ("vllm", ["--device=cpu"], "needs a GPU"),
        ("vllm", ["--component=draft=/x"], "takes no --component"),
        ("vllm", ["--nodes=2"], "needs --leader"),
        ("sglang", ["--engine-arg=--dp=2"], "use --attn-dp-size or replicas"),
        ("sglang", ["--engine-arg=--speculative-algorithm=EAGLE"], "holds no draft model"),
    ],
)
def test_what_a_daemon_cannot_serve_is_refused_before_it_starts(make, engine, flags, text):
    machine = make(engine)
    assert_one_line_failure(machine.serve(*flags).finished(), "InvalidSettings", text)
    assert machine.records("daemon") == []


def test_a_daemon_that_cannot_load_gives_its_own_reason(machine):
    machine.set("fail-load", "CUDA out of memory on rank 0")
    assert_one_line_failure(
        machine.serve().finished(), "OutOfMemory", "RuntimeError: CUDA out of memory on rank 0"
    )
    machine.set("hold-load")
    assert_one_line_failure(
        machine.serve("--warmup-timeout=1").finished(), "DaemonFailed", "was not ready in 1 s"
    )
    assert machine.running("rank") == []


def test_a_drain_keeps_the_daemon_until_its_engines_have_gone(vllm):
    keeper = vllm.serve("--drain-timeout=600").ready()
    (engine,) = serving(vllm, keeper, 1)
    keeper.process.terminate()
    eventually(lambda: keeper.status().stage == "Draining")
    (rank,) = vllm.running("rank")
    engine.process.terminate()
    assert keeper.finished().returncode == 0
    assert (is_running(rank), os.listdir(vllm.folder)) == (False, ["keeper.lock"])


def test_the_wrong_kind_of_client_is_told_so(make, vllm, serve, assorted_file):
    vllm.serve().ready()
    with pytest.raises(weightcache.WeightCacheError, match="serves only `weightcache launch -- vllm"):
        weightcache.attach(socket_dir=vllm.folder)
    other = make("sglang", "b")
    serve(assorted_file, folder=other.folder).ready()
    assert "give it --engine sglang" in other.launch().finished()[1]
    assert_one_line_failure(cli("launch", "--", "python", "app.py"), "InvalidSettings", "`vllm serve ...`")


def test_a_launcher_of_another_protocol_version_is_refused(vllm):
    vllm.serve().ready()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(vllm.folder / "lease.sock"))
        frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        frames.send(pb.LeaseFrame(version=2, launching="vllm"))
        assert frames.receive()[0].refusal.reason == "ProtocolError"


def test_seeding_is_wired_with_a_token_that_is_not_ours(vllm):
    vllm.serve("--seed-from=127.0.0.1:1", WEIGHTCACHE_SEED_TOKEN="secret").ready()
    words = vllm.records("daemon")[0]["words"]
    assert {"--seed-source-host=127.0.0.1", "--seed-source-port=7490", "--seed-listen-port=7490"} < {*words}
    assert any(word.startswith("--seed-token=") for word in words)
    assert "secret" not in "".join(words)


def node(machine, rank, leader):
    own = ["--status-address", leader] * (rank == 0)
    return machine.serve(
        "--tensor-parallel=4", "--nodes=2", f"--node-rank={rank}", f"--leader={leader}", *own
    )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_nodes_are_ready_only_together_and_restart_together(make, engine):
    machines, address = [make(engine, name) for name in "ab"], free_address()
    keepers = [node(machines[0], 0, address)]
    eventually(lambda: keepers[0].status().stage == "Gathering")
    machines[1].set("hold-load")
    keepers.append(node(machines[1], 1, address))
    eventually(lambda: len(list(machines[0].folder.glob("*/*.sock"))) == 2 and machines[1].running("rank"))
    assert [each.status().ready for each in keepers] == [False, False]
    machines[1].unset("hold-load")
    assert [shard.key.rank for each in keepers for shard in each.ready().status().shards] == [0, 1, 2, 3]
    assert machines[1].launch("--node-rank=1").weights() == b"base"

    def all_run_again(times):
        eventually(lambda: [len(each.records("daemon")) for each in machines] == [times, times])
        assert all(each.ready() for each in keepers)

    for times, victim in enumerate(machines, 2):
        os.kill(victim.running("rank")[0], signal.SIGKILL)
        all_run_again(times)
    for rank in (0, 1):
        keepers[rank].stop(signal.SIGKILL)
        keepers[rank] = node(machines[rank], rank, address)
        all_run_again(4 + rank)


def test_a_node_with_other_weights_cannot_join(make):
    first, second, address = make("vllm", "a"), make("vllm", "b"), free_address()
    write_model(second.model, b"tune")
    leader = node(first, 0, address)
    assert_one_line_failure(node(second, 1, address).finished(), "NodesDiffer", "other weights")
    assert first.records("daemon") == []

    write_model(first.model, b"tune")  # while it waits
    follower = node(second, 1, address)
    eventually(lambda: follower.process.poll() or leader.status().ready)
    if follower.process.poll():  # as a kubelet would
        node(second, 1, address)
    assert first.launch().weights() == b"tune"
