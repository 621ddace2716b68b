import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import weightcache
from tests.support.processes import eventually, python, run_engine
from weightcache.client.lease import Lease
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket


@pytest.fixture
def keeper(serve, assorted_file):
    return serve(assorted_file, "--drain-timeout", 600).ready()


@pytest.fixture
def raw(keeper):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(keeper.folder / "lease.sock"))
        yield FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)


def test_an_attach_needs_no_grpc_and_waits_for_a_torch_that_another_thread_is_importing(keeper, assorted):
    code = """
        import json, sys, threading, time, weightcache
        threading.Thread(target=__import__, args=["torch"]).start()
        while "torch" not in sys.modules:
            time.sleep(0.001)
        tensors = weightcache.attach(sys.argv[1]).tensors
        print(json.dumps([len(tensors), tensors["scalar"].item(), "grpc" in sys.modules]))
    """
    assert run_engine(code, keeper.folder) == [len(assorted), 2.5, False]


def test_no_socket_folder_names_the_variable_and_the_label():
    with pytest.raises(weightcache.SettingsError, match=r"WEIGHTCACHE_SOCKET_DIR.*weightcache\.io/cache"):
        weightcache.attach()


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_a_bad_timeout_is_refused(socket_dir, monkeypatch, value):
    monkeypatch.setenv("WEIGHTCACHE_TIMEOUT", value)
    with pytest.raises(weightcache.SettingsError, match="number of seconds"):
        weightcache.attach(socket_dir)


def test_an_engine_waits_for_the_build_and_holds_no_lease_meanwhile(stalled_keeper, caplog):
    with pytest.raises(weightcache.UnavailableError, match="still in stage Starting"):
        weightcache.attach(stalled_keeper.folder, timeout=0.2)
    caplog.set_level("INFO", "weightcache")
    with ThreadPoolExecutor() as pool:
        # A timeout that no socket can hold means for ever.
        waiters = [
            pool.submit(weightcache.attach, stalled_keeper.folder, timeout=each)
            for each in (None, sys.maxsize)
        ]
        eventually(lambda: caplog.text.count("waiting for the keeper") >= 2)
        assert stalled_keeper.status().leases == 0
        stalled_keeper.resume()
        assert [each.result().tensors["weight"].tolist() for each in waiters] == [[0, 1, 2, 3]] * 2


def test_an_attach_whose_grant_was_outdated_has_only_the_rest_of_its_timeout(keeper, monkeypatch):
    verdicts = [True, False]
    monkeypatch.setattr(Lease, "is_current", lambda _: time.sleep(0.1) or verdicts.pop())
    with mock.patch("weightcache.client.attachment.Lease", wraps=Lease) as taken:
        weightcache.attach(keeper.folder, timeout=500)
    first, second = (each.args[2] for each in taken.call_args_list)
    assert second <= first - 0.1


def test_a_waiting_engine_hears_why_the_build_failed(stalled_keeper):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(stalled_keeper.folder / "lease.sock"))
        frames = FrameSocket(connection, pb.LeaseFrame, MAX_LEASE_FRAME)
        frames.send(pb.LeaseFrame(version=1, acquire=pb.Acquire(component="model")))
        assert frames.receive()[0].waiting == "Starting"
        os.kill(stalled_keeper.children()[0], signal.SIGKILL)
        assert frames.receive()[0].refusal.reason == "BuilderFailed"


def test_another_component_or_rank_is_a_miss(keeper):
    with pytest.raises(weightcache.CacheMissError, match="no component 'draft', only 'model'"):
        weightcache.attach(keeper.folder, component="draft")
    with pytest.raises(weightcache.CacheMissError, match="rank: wanted 1, cached 0"):
        weightcache.attach(keeper.folder, rank=1)


def test_a_checkpoint_replaced_while_the_keeper_was_down_is_loaded_again(serve, tmp_path):
    save_file({"weight": torch.zeros(2)}, tmp_path / "model.safetensors")
    first = serve(tmp_path).ready()
    old = weightcache.attach(first.folder).tensors["weight"]
    first.stop(signal.SIGKILL)
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    second = serve(tmp_path).ready()
    assert weightcache.attach(second.folder).tensors["weight"].tolist() == [1, 1]
    assert old.tolist() == [0, 0]
    assert "model.safetensors of model has changed" in second.stop().stdout


def test_a_damaged_saved_manifest_costs_only_a_load(serve, assorted_file, socket_dir):
    (socket_dir / "model.0.manifest").write_bytes(b"\xff" * 9)
    assert serve(assorted_file).ready().status().ready


def test_a_terminating_keeper_waits_for_its_leases_and_grants_no_more(keeper, caplog):
    cache = weightcache.attach(keeper.folder)
    keeper.process.terminate()
    eventually(lambda: "is shutting down" in caplog.text)
    with pytest.raises(weightcache.UnavailableError, match="shutting down"):
        weightcache.attach(keeper.folder)
    assert (keeper.status().stage, keeper.status().ready) == ("Draining", False)
    del cache
    assert keeper.finished().returncode == 0


def test_a_forked_child_has_its_own_lease_and_can_attach(keeper):
    engine = """
        import os, sys, weightcache
        cache = weightcache.attach(sys.argv[1])
        if os.fork() == 0:
            print(weightcache.attach(sys.argv[1]).tensors["scalar"].item(), flush=True)
        sys.stdin.read()
    """
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(python(engine, keeper.folder), **pipes) as parent:
        assert parent.stdout.readline() == "2.5\n"
        eventually(lambda: keeper.status().leases == 2)
        parent.kill()
        eventually(lambda: keeper.status().leases == 1)
    eventually(lambda: keeper.status().leases == 0)


def test_a_fork_waits_for_grpc_to_settle(keeper):
    engine = """
        import json, os, sys, time
        from weightcache.client import rpc
        from weightcache.protocol import messages, services, sockets
        call = sockets.SocketDir.locate(sys.argv[1]), services.GET_STATUS, messages.StatusRequest()
        rpc.call(*call)
        start = time.monotonic()
        rpc.call(*call)
        if os.fork() == 0:
            os._exit(0)
        print(json.dumps(time.monotonic() - start))
    """
    assert run_engine(engine, keeper.folder) >= 0.2


def test_a_large_grant_that_nobody_reads_holds_up_no_other(serve, tmp_path):
    tensors = {f"{'layer.' * 20}{index}": torch.tensor(index) for index in range(10_000)}
    save_file(tensors, tmp_path / "many.safetensors")
    keeper = serve(tmp_path / "many.safetensors").ready()
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.connect(str(keeper.folder / "lease.sock"))
        wanted = pb.Acquire(component="model")
        FrameSocket(deaf, pb.LeaseFrame, 0).send(pb.LeaseFrame(version=1, acquire=wanted))
        eventually(lambda: keeper.status().leases == 1)
        cache = weightcache.attach(keeper.folder)
        assert cache.manifest.ByteSize() > 4 * deaf.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        assert cache.tensors == tensors
    eventually(lambda: keeper.status().leases == 1)


def test_another_protocol_version_is_refused(raw):
    raw.send(pb.LeaseFrame(version=2, acquire=pb.Acquire(component="model")))
    frame, descriptors = raw.receive()
    assert (frame.refusal.reason, descriptors) == ("ProtocolError", ())


def test_nonsense_costs_only_that_connection(raw, keeper):
    raw.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with pytest.raises(ConnectionError):
        raw.receive()
    assert "large" in weightcache.attach(keeper.folder).tensors


def test_a_peer_that_never_greets_is_dropped_and_one_that_did_is_not(keeper, raw, caplog):
    held = weightcache.attach(keeper.folder)
    with socket.socket(socket.AF_UNIX) as later:
        later.connect(str(keeper.folder / "lease.sock"))
        raw.socket.sendall(b"\0")
        assert (raw.socket.recv(1), later.recv(1)) == (b"", b"")
    assert held.tensors
    assert "lost the keeper" not in caplog.text
    assert keeper.status().leases == 1
