"""An attached engine gets what the builder has prepared, and as much KV cache as one from disk."""

import shutil

import pytest

from tests.sglang.servers import SMALL, Server
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import ON_GPU

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

NOTES_FOLDERS = """
import os

def register():
    from sglang.kernels.jit.utils.compile.cache import cache_root
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.runner.flashinfer_autotune import flashinfer_managed_autotune_cache_root

    def note_and_run(scheduler, run=Scheduler.run_event_loop):
        with open(os.environ["NOTES"], "a") as notes:
            print(cache_root(), flashinfer_managed_autotune_cache_root(), file=notes)
        run(scheduler)

    Scheduler.run_event_loop = note_and_run
"""

# A device of 64 MiB. It holds the keeper's weights, and any others that this process has.
STAND_IN_FOR_GPU_MEMORY = """
import gc, os, psutil, torch

def free_gib(*given, **named):
    mapped = psutil.Process().memory_maps(False)
    ranges = [at.addr.split("-") for at in mapped if "memfd:weightcache" in at.path]
    found = [at for at in gc.get_objects() if issubclass(type(at), torch.nn.Parameter)]
    weights = {at.data_ptr(): at.nbytes for at in found}
    own = [size for at, size in weights.items() if not any(int(a, 16) <= at < int(b, 16) for a, b in ranges)]
    return ((64 << 20) - int(os.environ.get("CACHED_BYTES", 0)) - sum(own)) / 2**30

def register():
    from sglang.srt.distributed import bootstrap
    from sglang.srt.mem_cache import kv_cache_configurator

    bootstrap.get_available_gpu_memory = kv_cache_configurator.get_available_gpu_memory = free_gib
"""


def test_an_engine_looks_for_kernels_and_tuning_where_the_builder_put_them(sites, tmp_path, cache_dir):
    site = sites("a", NOTES=str(notes := tmp_path / "notes"))
    site.add_plugin("notes_folders", NOTES_FOLDERS)
    CASES["bf16-dense"].make(built := tmp_path / "built")
    shutil.copytree(built, copy := tmp_path / "copy")
    site.keeper(built, SMALL).ready()
    site.server(copy, [*SMALL, "--dtype=bfloat16"], ["launch"]).answer()
    loading, proving, engine = notes.read_text().splitlines()
    assert loading == proving == engine
    assert [each.startswith(str(cache_dir)) for each in engine.split()] == [True, True]


@pytest.mark.skipif(ON_GPU, reason="its stand-in for GPU memory reads the host's mappings")
def test_the_kv_cache_is_within_a_hundredth_of_a_disk_loads(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    keeper = site.keeper(tmp_path, SMALL).ready()
    site.add_plugin("stand_in_for_gpu_memory", STAND_IN_FOR_GPU_MEMORY)
    arguments = [*SMALL, "--max-total-tokens=1000000", "--mem-fraction-static=0.5"]

    def capacity(server: Server):
        server.answer()
        return server.capacity()

    expected = site.from_disk(tmp_path, arguments, capacity)
    site.env["CACHED_BYTES"] = str(keeper.status().shards[0].resident_bytes)
    assert expected < 32 << 10  # so the stand-in has decided it, at 1 KiB for each token
    assert capacity(site.server(tmp_path, arguments, ["launch"])) == pytest.approx(expected, rel=0.01)
