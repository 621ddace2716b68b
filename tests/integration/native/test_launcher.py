"""`weightcache launch`: waiting, attaching, missing and falling back."""

import signal
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import pytest

import weightcache
from tests.support.native import GPUS, tallies
from tests.support.processes import (
    assert_one_line_failure,
    cli,
    eventually,
    free_address,
    http_get,
)
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket
from weightcache_daemon.probing import unix_http_status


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
    daemon, engine = (machine.records(kind)[0]["environment"] for kind in ("daemon", "engine"))
    for name in ("SGLANG_CACHE_DIR", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"):
        assert daemon[name] == engine[name]
        assert daemon[name].startswith(str(cache_dir))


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


def test_a_config_file_is_checked_too(machine, tmp_path):
    machine.serve().ready()
    (tmp_path / "config.yaml").write_text("tensor_parallel_size: 4\n")
    assert "--tensor-parallel-size 4" in machine.launch("--config", tmp_path / "config.yaml").finished()[1]
    assert "as a YAML mapping" in machine.launch("--config", tmp_path / "absent.yaml").finished()[1]


def test_with_no_keeper_the_launcher_gives_up_at_its_timeout(machine):
    code, said = machine.launch(own=["--timeout", 0.2]).finished()
    assert (code, "no keeper answers" in said) == (1, True)


def test_a_waiting_launcher_stops_when_it_is_told_to(machine):
    machine.set("hold-load")
    machine.serve()
    engine = machine.launch()
    assert "waiting for the daemon" in engine.process.stderr.readline()
    engine.process.terminate()
    assert engine.finished()[0] == 128 + signal.SIGTERM  # by a handler, which PID 1 needs


def test_an_engine_that_sees_every_gpu_is_left_with_its_daemons(machine):
    machine.serve(NVIDIA_VISIBLE_DEVICES=GPUS[1]).ready()
    for given, wanted in [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "4,6"}, "6")]:
        assert machine.launch(**given).weights() == b"base"
        assert machine.records("engine")[-1]["environment"]["CUDA_VISIBLE_DEVICES"] == wanted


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


def test_the_wrong_kind_of_client_is_told_so(make, machine, serve, assorted_file):
    machine.serve().ready()
    with pytest.raises(weightcache.WeightCacheError, match="serves only `weightcache launch -- sglang"):
        weightcache.attach(socket_dir=machine.folder)
    other = make("b")
    serve(assorted_file, folder=other.folder).ready()
    assert "give it --engine sglang" in other.launch().finished()[1]
    assert_one_line_failure(cli("launch", "--", "python", "app.py"), "InvalidSettings", "`vllm serve ...`")


def test_a_launcher_of_another_protocol_version_is_refused(machine):
    machine.serve().ready()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(machine.folder / "lease.sock"))
        frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        frames.send(pb.LeaseFrame(version=2, launching="sglang"))
        assert frames.receive()[0].refusal.reason == "ProtocolError"
