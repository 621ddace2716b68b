"""The clean-up, with work pending and with others on the GPU."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import weightcache
from tests.support.gpu import MIB
from tests.support.models import same_tensors
from tests.support.pauses import Pause, python_path
from tests.support.transports import IPC, VMM
from tests.support.tuning import FUNCTIONS, last_line, save_layers, warm_up

pytestmark = pytest.mark.gpu
UNTUNED = "--autotune", "off"


@pytest.fixture
def file(tmp_path):
    return save_layers(tmp_path / "model.safetensors", (1024, 1024))


@pytest.mark.parametrize("transport", [VMM, IPC])
def test_the_weights_stay_and_another_user_of_the_gpu_changes_nothing(serve, file, tmp_path, transport):
    pause = Pause(tmp_path / "pause", "warmup/sweep.py", "sweep")
    keeper = serve(file, *warm_up("leave_work_pending"), *UNTUNED, transport=transport, env=pause.env)
    pause.reached()  # between the two measurements
    ballast = torch.empty(4096 * MIB, dtype=torch.uint8, device="cuda")
    pause.resume()
    clean_up = keeper.ready().status().shards[0].clean_up
    assert clean_up.verdict.status
    assert clean_up.before_bytes - clean_up.after_bytes > 500 * MIB
    assert same_tensors(weightcache.attach(keeper.folder).tensors, load_file(file))
    del ballast
    torch.cuda.empty_cache()


def test_work_that_is_pending_on_two_streams_ends_well(serve, engine, file):
    serve(file, *UNTUNED, transport="ipc")
    user = engine(
        "import warm_ups, torch.distributed as dist;"
        " from weightcache_daemon.builder.warmup.sweep import sweep",
        {"PYTHONPATH": python_path(FUNCTIONS.parent)},
    )
    user.run("""
        weight = weightcache.attach(timeout=120).tensors["0.weight"]
        before = weight.cpu()
        expected = torch.nn.functional.linear(weight, weight, weight[:, 0].contiguous()).cpu()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        results = warm_ups.queue_on_two_streams(weight)
        swept = sweep()
    """)
    assert user.run("swept.before_bytes - swept.after_bytes") >= 64 * MIB
    assert user.run("[torch.equal(each.cpu(), expected) for each in results]") == [True, True]
    assert user.run("torch.equal(weight.cpu(), before), dist.is_initialized()") == [True, False]
    assert user.run("del results; sweep().after_bytes") == 0


def test_a_process_that_keeps_gpu_memory_keeps_the_gate_closed(serve, file, tmp_path):
    env = {"WARM_UP_FOLDER": str(tmp_path)}
    keeper = serve(file, *warm_up("leave_a_process"), *UNTUNED, transport="vmm", env=env)
    keeper.process.wait()
    pid = json.loads((tmp_path / "calls").read_text())["pid"]
    os.kill(pid, signal.SIGKILL)
    assert last_line(keeper.finished()).startswith(f"weightcache: WorkspaceHeld: process {pid}, ")
