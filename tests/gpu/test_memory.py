"""How much of the GPU a build takes, and that a failed one gives it all back."""

import os
import signal
import threading

import pytest
import torch

import weightcache
from tests.support.gpu import MIB, used_bytes
from tests.support.models import save_sparse, save_sparse_llama_60gb
from tests.support.pauses import Pause
from tests.support.processes import assert_one_line_failure, eventually

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
GIB = 1 << 30


def needs(gib):
    if torch.cuda.get_device_properties(0).total_memory < gib * GIB:
        pytest.skip(f"needs a GPU with {gib} GiB")


@pytest.mark.parametrize(("autotune", "spare"), [("off", GIB), ("required", 2 * GIB)])
def test_a_60_gb_model_fills_with_little_more_than_its_size(serve, tmp_path, autotune, spare):
    needs(70)
    names = save_sparse_llama_60gb(tmp_path)
    samples, done = [used_bytes()], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(used_bytes())

    threading.Thread(target=sample, daemon=True).start()
    try:
        keeper = serve(tmp_path, "--autotune", autotune, transport="vmm").ready()
    finally:
        done.set()
    size = keeper.status().shards[0].resident_bytes
    print(f"{size / 1e9:.1f} GB of weights; at most {(max(samples) - samples[0] - size) / MIB:.0f} MiB more")
    assert size > 60e9
    assert size <= max(samples) - samples[0] <= size + spare
    tensors = weightcache.attach(keeper.folder).tensors
    marks = [tensors[name].view(torch.int16).flatten()[-1].item() for name in names]
    assert marks == list(range(1, len(names) + 1))
    del tensors
    keeper.stop()
    eventually(lambda: used_bytes() <= samples[0] + GIB)


@pytest.mark.parametrize("transport", ["vmm", "ipc"])
def test_a_killed_builder_frees_every_builders_memory(serve, tmp_path, transport):
    save_sparse(tmp_path / "model.safetensors", {"weight": [GIB]})
    before, pause = used_bytes(), Pause(tmp_path / "pause", "builder/fill.py", "fill")
    keeper = serve(tmp_path, "--component", f"draft={tmp_path}", transport=transport, env=pause.env)
    builders = pause.reached(2)
    assert used_bytes() - before > 4 * GIB
    os.kill(builders[0], signal.SIGKILL)
    assert_one_line_failure(keeper.finished(), "BuilderFailed", "killed")
    eventually(lambda: used_bytes() <= before)


@pytest.mark.parametrize("transport", ["vmm", "ipc"])
def test_a_gpu_that_others_have_filled_gives_out_of_memory(serve, tmp_path, transport):
    """The model is smaller than the GPU, and larger than what this process leaves of it."""
    ballast = torch.empty(4 * GIB, dtype=torch.uint8, device="cuda")
    save_sparse(
        tmp_path / "model.safetensors",
        {str(at): [GIB // 2] for at in range(torch.cuda.mem_get_info()[0] // GIB + 1)},
    )
    before = used_bytes()
    done = serve(tmp_path, transport=transport).finished()
    assert_one_line_failure(done, "OutOfMemory", f"cannot allocate for {tmp_path}")
    eventually(lambda: used_bytes() <= before)
    del ballast
    torch.cuda.empty_cache()


def test_a_restart_makes_no_second_copy(serve, tmp_path):
    save_sparse(tmp_path / "model.safetensors", {"weight": [GIB]})
    keeper = serve(tmp_path, transport="vmm").ready()
    survivor, before = weightcache.attach(keeper.folder), used_bytes()
    keeper.stop(signal.SIGKILL)
    assert serve(tmp_path, transport="vmm").ready().status().shards[0].key == survivor.manifest.key
    eventually(lambda: used_bytes() <= before)
