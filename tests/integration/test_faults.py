"""Crashes of keepers and builders, and memory that runs out."""

import os
import resource
import shutil
import signal
import socket
from contextlib import ExitStack

import grpc
import pytest

import weightcache
from tests.support.models import save_constant, save_sparse
from tests.support.pauses import Pause
from tests.support.processes import assert_one_line_failure, eventually, is_running
from tests.support.transports import IPC, descriptor_transports, every_transport
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket
from weightcache.protocol.services import WATCH_STATUS

STAGES = {
    "Starting": ("builder/resolve.py", "resolve", "call"),
    "Loading": ("engines/safetensors/load.py", "load", "call"),
    "Filling, before": ("builder/fill.py", "fill", "call"),
    "Filling, after": ("builder/build.py", "fill", "return"),
}


def files_held(keeper):
    links = (entry.path for entry in os.scandir(f"/proc/{keeper.process.pid}/fd"))
    return {os.stat(link).st_ino for link in links if "memfd:weightcache" in os.path.realpath(link)}


@descriptor_transports
def test_a_killed_keeper_gets_the_very_same_memory_back_with_the_files_gone(serve, engine, file, transport):
    draft = save_constant(file.with_name("draft.safetensors"), 2)
    flags = file, "--component", f"draft={draft}"
    keeper, survivor = serve(*flags, transport=transport), engine()
    total = "sum(each.tensors['weight'].sum().item() for each in caches)"
    survivor.run("caches = [weightcache.attach(component=c, timeout=120) for c in ('model', 'draft')]")
    before, held = [shard.key for shard in keeper.status().shards], files_held(keeper)
    assert len(held) == (2 if transport == "memfd" else 0)
    shutil.rmtree(file.parent)
    for _ in range(2):
        keeper.stop(signal.SIGKILL)
        assert survivor.run(total) == 12
        keeper = serve(*flags, transport=transport).ready()
        assert [shard.key for shard in keeper.status().shards] == before
        assert (keeper.segments(), keeper.children(), files_held(keeper)) == (2, [], held)
    survivor.kill()
    assert weightcache.attach(keeper.folder, component="draft").tensors["weight"].tolist() == [2] * 4
    assert "Loading" not in keeper.stop().stdout


@pytest.mark.parametrize("change", ["another model", "other flags", "a manifest of another user"])
def test_memory_that_nothing_vouches_for_is_not_served(serve, file, change, request):
    keeper = serve(file).ready()
    survivor = weightcache.attach(keeper.folder)
    keeper.stop(signal.SIGKILL)
    arguments = [file, "--writable", "weight"] if change == "other flags" else [file]
    if change == "another model":
        arguments = [save_constant(file.with_name("other.safetensors"), 2)]
    if change == "a manifest of another user":
        request.getfixturevalue("as_root")
        os.chown(keeper.folder / "model.0.manifest", 4321, -1)
    assert weightcache.attach(serve(*arguments).ready().folder).manifest.key != survivor.manifest.key


@pytest.mark.parametrize("transport", [IPC])
@pytest.mark.parametrize("victim", ["keeper", "exporter"])
def test_with_ipc_each_engine_follows_its_policy_when_the_daemon_dies(serve, engine, file, transport, victim):
    keeper, by_default, by_choice = (
        serve(file, transport=transport),
        engine(env={"WEIGHTCACHE_ON_LOSS": ""}),
        engine(),
    )
    by_default.run("cache = weightcache.attach(timeout=120)")
    by_choice.run("import threading; lost = threading.Event(); cache = weightcache.attach(on_loss=lost.set)")
    assert by_choice.run("lost.is_set()") is False
    os.kill(keeper.process.pid if victim == "keeper" else keeper.children()[0], signal.SIGKILL)
    assert by_default.process.wait(120) == 75
    assert by_choice.run("lost.wait(120)") is True  # with the keeper an unreaped zombie


@every_transport
def test_an_unreaped_zombie_holds_no_lease_and_no_folder(serve, engine, file, transport):
    keeper, victim = serve(file, transport=transport), engine()
    victim.run("cache = weightcache.attach(timeout=120)")
    assert keeper.status().leases == 1
    os.kill(victim.process.pid, signal.SIGKILL)
    eventually(lambda: keeper.status().leases == 0)
    os.kill(keeper.process.pid, signal.SIGKILL)
    for process in (victim.process, keeper.process):
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert weightcache.attach(serve(file, transport=transport).ready().folder).tensors["weight"][0] == 1
    assert all(os.path.exists(f"/proc/{process.pid}") for process in (victim.process, keeper.process))


@every_transport
@pytest.mark.parametrize("stage", STAGES)
def test_a_builder_killed_at_any_stage_stops_the_others(serve, file, tmp_path, stage, transport):
    pause = Pause(tmp_path / "pause", *STAGES[stage])
    keeper = serve(file, "--component", f"draft={file}", transport=transport, env=pause.env)
    builders = pause.reached(1 if stage == "Starting" else 2)
    assert keeper.status().stage == stage.partition(",")[0]
    os.kill(builders[-1], signal.SIGKILL)
    assert_one_line_failure(keeper.finished(), "BuilderFailed", "killed (SIGKILL)")
    assert not any(map(is_running, builders))
    assert [path.name for path in keeper.folder.iterdir()] == ["keeper.lock"]


def test_a_builder_whose_mapped_file_gets_shorter_is_explained(serve, file, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef build(request):\n    os.truncate(request.path, 0)\n"
        "    return {name: each + 1 for name, each in request.tensors.items()}"
    )
    keeper = serve(file, "--engine", f"{tmp_path}/own.py:build")
    assert_one_line_failure(keeper.finished(), "BuilderFailed", "SIGBUS, as it does when a file gets shorter")


@descriptor_transports
@pytest.mark.parametrize("stage", STAGES)
def test_a_builder_killed_during_a_reload_costs_no_engine_its_weights(
    serve, file, tmp_path, stage, transport
):
    pause = Pause(tmp_path / "pause", *STAGES[stage])
    pause.resume()
    keeper = serve(file, transport=transport, env=pause.env).ready()
    old = weightcache.attach(keeper.folder).tensors["weight"]
    pause.rearm()
    save_constant(file, 2)
    with pytest.raises(weightcache.UnavailableError, match="still in stage"):
        weightcache.attach(keeper.folder, timeout=0)
    os.kill(*pause.reached(), signal.SIGKILL)
    eventually(lambda: keeper.status().stage == "Stale")
    assert (keeper.segments(), keeper.children()) == (1, [])
    pause.resume()
    assert (weightcache.attach(keeper.folder).tensors["weight"][0].item(), old[0].item()) == (2, 1)


@descriptor_transports
def test_a_builder_killed_while_it_checks_returned_memory_costs_only_a_load(serve, file, tmp_path, transport):
    keeper = serve(file, transport=transport).ready()
    survivor = weightcache.attach(keeper.folder)
    keeper.stop(signal.SIGKILL)
    pause = Pause(tmp_path / "pause", "builder/verify.py", "objection_to")
    successor = serve(file, transport=transport, env=pause.env)
    os.kill(*pause.reached(), signal.SIGKILL)
    assert weightcache.attach(successor.folder).tensors["weight"][0] == survivor.tensors["weight"][0]
    assert successor.segments() == 1


@every_transport
def test_a_model_that_cannot_fit_is_refused_before_any_memory_is_taken(serve, tmp_path, transport):
    save_sparse(tmp_path / "huge.safetensors", {"weight": [1 << 40]})
    pause = Pause(tmp_path / "pause", "builder/build.py", "fill")  # it would wait here for ever
    done = serve(tmp_path / "huge.safetensors", transport=transport, env=pause.env).finished()
    assert_one_line_failure(done, "OutOfMemory", f"{tmp_path / 'huge.safetensors'} needs 2.0TiB on ")


def test_memory_that_runs_out_in_the_fill_is_reported(serve, tmp_path):
    save_sparse(tmp_path / "model.safetensors", {"weight": [1 << 29]})
    pause = Pause(tmp_path / "pause", "builder/build.py", "fill")
    keeper = serve(tmp_path, env=pause.env)
    resource.prlimit(*pause.reached(), resource.RLIMIT_AS, (1 << 30, 1 << 30))
    pause.resume()
    assert_one_line_failure(keeper.finished(), "OutOfMemory", f"cannot allocate for {tmp_path}")


@every_transport
def test_an_engine_can_start_long_before_the_daemon_and_on_a_stale_socket(serve, engine, file, transport):
    dead = serve(file, transport=transport).ready()
    dead.stop(signal.SIGKILL)
    assert (dead.folder / "lease.sock").exists()
    patient = engine()
    patient.run("None")
    patient.begin("weightcache.attach(timeout=300).tensors['weight'].tolist()")
    with pytest.raises(weightcache.UnavailableError, match="no keeper answers") as raised:
        weightcache.attach(dead.folder)  # after the whole of the default wait
    assert str(dead.folder / "lease.sock") in str(raised.value)
    assert "check that `weightcache serve` runs" in str(raised.value)
    first, second = serve(file, transport=transport), serve(file, transport=transport)
    assert patient.result() == [1] * 4
    loser = eventually(lambda: [each for each in (first, second) if each.process.poll() is not None])
    assert_one_line_failure(*(each.finished() for each in loser), "InvalidSettings", "another keeper serves")
    assert (second if first in loser else first).status().ready


@every_transport
def test_stalled_clients_hold_up_nobody(serve, engine, file, transport):
    keeper, frozen = serve(file, transport=transport), engine()
    frozen.run("cache = weightcache.attach(timeout=120)")
    frozen.process.send_signal(signal.SIGSTOP)
    with ExitStack() as stack:

        def connect(name):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(keeper.folder / name))
            return connection

        connect("keeper.sock")
        connect("lease.sock")
        connect("lease.sock").sendall(b"\0\0\0\x40half a frame")
        deaf = FrameSocket(connect("lease.sock"), pb.LeaseFrame, MAX_LEASE_FRAME)
        deaf.send(pb.LeaseFrame(version=1, acquire=pb.Acquire(component="model")))
        eventually(lambda: keeper.status().leases == 2)
        channel = stack.enter_context(grpc.insecure_channel(f"unix:{keeper.folder}/keeper.sock"))
        unread = WATCH_STATUS.on(channel)(pb.StatusRequest())
        save_constant(file, 2)
        assert weightcache.attach(keeper.folder).tensors["weight"][0] == 2
        assert unread.is_active()
        assert keeper.stop().returncode == 0
