"""A standby takes over from an SGLang that has crashed, and holds no KV memory until then."""

import errno
import json
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.sglang.servers import SMALL, bytes_per_token
from tests.support.hub import stand_in_hub
from tests.support.processes import CLI, eventually
from tests.vllm.checkpoints import CASES, write_tensors
from tests.vllm.servers import Process, await_end
from weightcache.engines.sglang.takeover import crashes, kv
from weightcache.errors import DeviceError
from weightcache.memory import reservations
from weightcache.memory.devices.host import Host

pytestmark = pytest.mark.timeout(1200)

KV_BYTES = 256 << 20
STANDBY = ["run", "--standby"]
WARM_UP_PROMPT = "The capital city of France is"
# As LLaVA's image processor does during the warm-up.
FORKS_A_WORKER = """
import multiprocessing, signal

def register():
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    def fork_and_freeze(manager, freeze=TokenizerManager.freeze_gc):
        multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()
        return freeze(manager)

    TokenizerManager.freeze_gc = fork_and_freeze
"""


def kv_bytes(scheduler):
    return sum(each.rss for each in scheduler.memory_maps() if "weightcache-reserved" in each.path)


def after_warm_up_prompt(server):
    """With no salt, so that it would hit whatever a warm-up has left in the prefix cache."""
    greedy = dict(max_new_tokens=8, temperature=0, ignore_eos=True)
    body = dict(text=f"{WARM_UP_PROMPT} not known", sampling_params=greedy)
    return server.until(lambda: server.post("/generate", body))


def test_a_standby_answers_as_the_first_and_gets_its_kv_memory_only_at_its_turn(sites, tmp_path):
    """To spare a start, this engine is also offline, and an entrypoint script hides its command."""
    with stand_in_hub(tmp_path) as hub:
        CASES["bf16-dense"].make(hub.folder)
        site = sites("a", HF_HUB_OFFLINE="0")
        keeper = site.keeper("team/model", SMALL).ready()
    site.env |= {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    site.hide_commands(STANDBY)
    arguments = [*SMALL, f"--max-total-tokens={KV_BYTES // bytes_per_token(hub.folder)}"]
    server = site.server("team/model", arguments, program=site.script("exec sglang serve"))
    expected, capacity = server.answer(), server.capacity()
    server.await_standby()
    active, standby = server.schedulers()
    assert kv_bytes(standby) == 0
    assert active.memory_info().rss - standby.memory_info().rss > KV_BYTES / 2
    assert [each for each in standby.parent().net_connections() if each.status == psutil.CONN_LISTEN] == []

    # The scheduler is stopped first, so that both requests are sure to be open at the kill.
    active.suspend()
    with closing(_sent(server, stream=False)) as plain, closing(_sent(server, stream=True)) as streamed:
        stream = streamed.getresponse()
        began = time.monotonic()
        active.kill()
        refusal = plain.getresponse()
        assert (refusal.status, b"send the request again" in refusal.read()) == (503, True)
        assert b"send the request again" in stream.read()
    server.first_token()
    print(f"A first token {time.monotonic() - began:.3f} s after a kill of the scheduler")
    assert after_warm_up_prompt(server)["meta_info"]["cached_tokens"] == 0
    assert (server.answer(), server.capacity(), server.schedulers()[0]) == (expected, capacity, standby)
    assert kv_bytes(standby) >= KV_BYTES

    server.await_standby(2)
    standby, following = server.schedulers()
    began = time.monotonic()
    standby.parent().kill()
    await_end([standby])
    host, _, port = server.address.rpartition(":")
    socket.create_connection((host, int(port))).close()
    server.first_token()
    print(f"A first token {time.monotonic() - began:.3f} s after a kill of the server")
    assert (server.answer(), server.schedulers()[0]) == (expected, following)
    assert keeper.hits()["restart"] == 2

    tree = server.tree()
    server.process.terminate()
    assert server.process.wait(120) == 0
    await_end(tree)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["--tp=2", "--pp-size=2"])
def test_each_rank_of_a_standby_takes_over(site, tmp_path, layout):
    arguments = [*CASES["bf16-experts"].make(tmp_path), *SMALL, layout, "--max-total-tokens=65536"]
    site.keeper(tmp_path, arguments).ready()
    server = site.server(tmp_path, arguments, STANDBY)
    expected = server.answer()
    server.await_standby()
    _, second, *standbys = server.schedulers()
    second.kill()
    assert (server.answer(), server.schedulers()[:2]) == (expected, standbys)
    assert all(map(kv_bytes, standbys))


@pytest.mark.long
def test_a_standby_that_has_waited_through_a_reload_never_serves(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    site.keeper(tmp_path, SMALL).ready()
    server = site.server(tmp_path, SMALL, STANDBY)
    old = server.answer()
    server.await_standby()
    tensors = load_file(tmp_path / "model.safetensors")
    write_tensors(tmp_path / "new", tensors | {"model.norm.weight": -tensors["model.norm.weight"]})
    (tmp_path / "new").rename(tmp_path / "model.safetensors")
    assert site.start(Process, [*CLI, "reload"]).process.wait(600) == 0
    server.schedulers()[0].kill()
    assert server.answer()[0][1] != old[0][1]
    assert "has been replaced" in server.log


@pytest.mark.long
def test_a_server_that_has_loaded_from_disk_gets_a_spare_and_no_standby(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    server = site.server(tmp_path, SMALL, [*STANDBY, "--fallback", "--timeout=0"])
    expected, spares = server.answer(), server.await_spare(2)
    assert "There is no standby" in server.log
    server.schedulers()[0].kill()
    assert server.answer() == expected
    assert server.schedulers()[0] in spares


@pytest.mark.long
def test_a_standby_whose_server_has_forked_takes_over(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    site.keeper(tmp_path, SMALL).ready()
    site.add_plugin("forks_a_worker", FORKS_A_WORKER)
    server = site.server(tmp_path, SMALL, STANDBY)
    expected = server.answer()
    server.await_standby()
    active, standby = server.schedulers()
    assert standby.parent().cmdline() in [each.cmdline() for each in standby.parent().children()]
    active.kill()
    assert (server.answer(), server.schedulers()[0]) == (expected, standby)


def test_a_compressors_empty_row_outlasts_the_wait_for_a_turn():
    from sglang.srt.mem_cache.deepseek_v4_compress_state import CompressStatePool

    held = []
    with (
        mock.patch.object(kv, "hook", return_value=lambda: SimpleNamespace(device="cpu")),
        kv._Reserving(held),
    ):
        keys = torch.zeros(1 << 20, device="cpu")
        pool = CompressStatePool(4096, 8, True, 64, torch.float32, "cpu", False, 4)
    for each in held:
        each.release()
        each.fill()
    assert pool.kv_score_buffer[-1].score.isneginf().all()
    assert [each.bytes.data_ptr() for each in held] == [keys.data_ptr()]


def test_a_reservation_waits_a_while_for_a_dead_servers_memory(monkeypatch):
    reservation, full = reservations.Reservation(Host(), 1 << 20), DeviceError("full", reason="OutOfMemory")
    reservation.release()
    back = mock.Mock(wraps=reservation._addresses.back, side_effect=[full, full, mock.DEFAULT, full])
    monkeypatch.setattr(reservation._addresses, "back", back)
    reservation.fill()
    assert not reservation.bytes.any()

    reservation.release()
    monkeypatch.setattr(reservations, "_WAIT_SECONDS", 0)
    with pytest.raises(DeviceError, match="full"):
        reservation.fill()


def test_a_death_is_noticed_while_the_childs_pipe_is_still_open(monkeypatch):
    monkeypatch.setattr(crashes, "os", system := mock.Mock(getpid=os.getpid))
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        eventually(lambda: psutil.Process(child.pid).cmdline())
        watched = [SimpleNamespace(pid=child.pid, sentinel=ours)]
        crashes.notice_at_once(SimpleNamespace(_processes=watched, _stop_event=threading.Event()), ())
        assert not system.kill.called
        child.kill()
        eventually(lambda: system.kill.called, 10)
    system.kill.assert_called_once_with(os.getpid(), signal.SIGQUIT)


def _sent(server, stream):
    body = dict(input_ids=[100, 101], sampling_params=dict(max_new_tokens=8), stream=stream)
    connection = HTTPConnection(server.address, timeout=120)
    connection.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_a_want_of_descriptors_is_no_death():
    with mock.patch("pathlib.Path.read_bytes", side_effect=OSError(errno.EMFILE, "Too many open files")):
        assert crashes._is_alive(os.getpid())
