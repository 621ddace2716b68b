"""`weightcache verify`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import weightcache
from tests.support.pauses import Pause
from tests.support.processes import assert_one_line_failure, cli, eventually
from tests.support.transports import IPC, every_transport


@every_transport
def test_an_intact_cache_matches(serve, assorted_file, assorted, transport):
    keeper = serve(assorted_file, transport=transport).ready()
    done = keeper.command("verify")
    assert (done.returncode, done.stdout) == (
        0,
        f"model rank 0: all {len(assorted)} tensors match a fresh load\n",
    )
    assert (keeper.status().ready, keeper.status().leases) == (True, 0)
    assert len(keeper.children()) == (transport == "ipc")


@every_transport
def test_each_tensor_that_differs_is_named(serve, tmp_path, transport):
    file, ones = tmp_path / "model.safetensors", torch.ones
    save_file({"same": ones(2), "value": ones(3 << 20), "shape": ones(2, 3), "old": ones(1)}, file)
    keeper = serve(file, transport=transport).ready()
    one_off = ones(3 << 20).index_fill(0, torch.tensor(-1), 2)
    save_file({"same": ones(2), "value": one_off, "shape": ones(3, 2), "new": ones(1)}, file)
    done = keeper.command("verify")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "model rank 0: 4 of 5 tensors differ from a fresh load",
        "  new: only in the fresh load",
        "  old: only resident",
        "  shape: resident as float32 [2, 3] with strides [3, 1], "
        "loaded as float32 [3, 2] with strides [2, 1]",
        "  value: other bytes",
        "The memory is as it was filled. If the checkpoint has changed, run `weightcache reload`.",
    ]


@pytest.mark.parametrize("transport", [IPC])
def test_memory_that_an_engine_has_written_to_is_replaced(serve, assorted_file, transport):
    keeper = serve(assorted_file, transport=transport).ready()
    damaged = weightcache.attach(keeper.folder).tensors["scalar"]
    assert damaged.zero_().item() == 0
    done = keeper.command("verify")
    assert done.returncode == 1
    assert "  scalar: other bytes\nThe memory has been written to." in done.stdout
    assert weightcache.attach(keeper.folder).tensors["scalar"].item() == 2.5


def test_a_killed_builder_leaves_the_cache_ready(serve, assorted_file, tmp_path):
    pause = Pause(tmp_path / "pause", "builder/verify.py", "compare")
    keeper = serve(assorted_file, env=pause.env).ready()
    with ThreadPoolExecutor() as pool:
        verifying = pool.submit(keeper.command, "verify")
        os.kill(*pause.reached(), signal.SIGKILL)
        assert_one_line_failure(verifying.result(), "BuilderFailed", "killed")
    eventually(lambda: keeper.status().ready and not keeper.status().leases)


def test_a_released_component_is_left_out(serve, assorted_file):
    keeper = serve(assorted_file, "--component", f"draft={assorted_file}").ready()
    weightcache.attach(keeper.folder, mode="copy", release=True)
    assert keeper.command("verify").stdout.startswith("draft rank 0: all")
    weightcache.attach(keeper.folder, component="draft", mode="copy", release=True)
    assert_one_line_failure(keeper.command("verify"), "Unavailable", "nothing is resident")


def test_with_no_keeper(socket_dir):
    assert_one_line_failure(cli("verify", "--socket-dir", socket_dir), "Unavailable", "no keeper answers")
