"""The real FlashInfer, with a keeper that starts on an empty cache folder."""

import re
import shutil
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.gpu import MIB, used_bytes
from tests.support.keys import keyed
from tests.support.models import save_llama_8b
from tests.support.pauses import python_path
from tests.support.processes import Keeper, eventually, free_address
from tests.support.tuning import FUNCTIONS, last_line, save_layers, verdicts, warm_up
from weightcache_daemon.keeper.servers import metrics

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
COUNTS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1280, 1536, 1792, 2048]
ENTRIES = [5 * len(COUNTS), 2 * len(COUNTS)]

# It imports first and attaches later, and counts with none of the loader's code.
PLAIN_FLASHINFER = """
    import flashinfer, grpc._channel, grpc._simple_stubs, weightcache.tuning.flashinfer
    import weightcache.memory.transports.vmm
    from flashinfer.autotuner import AutoTuner

    found, profiled, search = [], [], AutoTuner.search_cache
    AutoTuner.search_cache = lambda *given, **named: found.append(search(*given, **named)) or found[-1]
    AutoTuner._profile_single_kernel = lambda *given, **named: profiled.append(1)

    def multiply(component, counts):
        tensors, worst = weightcache.attach(component=component).tensors, 0
        shapes = {each.shape: name for name, each in tensors.items() if each.dim() == 2}
        found.clear()
        for name in shapes.values():
            weight, bias = tensors[name], tensors.get(name.replace("weight", "bias"))
            for count in counts:
                rows = torch.randn(count, weight.shape[1], device="cuda", dtype=torch.bfloat16)
                ours = flashinfer.mm_bf16(rows, weight.t(), bias=bias, backend="cublaslt").float()
                expected = torch.nn.functional.linear(rows, weight, bias).float()
                worst = max(worst, float((ours - expected).norm() / expected.norm()))
        assert worst < 0.01, worst
        return [sum(each[0] for each in found), len(found), len(profiled)]

    def modules():
        return sorted({line.split()[-1] for line in open("/proc/self/maps") if "cached_ops" in line})
"""
TRANSFORMERS = "from transformers import AutoModelForCausalLM"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    assert find_spec("flashinfer"), "install flashinfer-python and the CUDA toolkit"
    folder, address = tmp_path_factory.mktemp("tuned"), free_address()
    model = save_llama_8b(folder / "model", layers=2)
    draft = save_layers(folder / "draft.safetensors", (2048, 1024), (1024, 2048))
    flags = "--component", f"draft={draft}", "--autotune", "required"
    with ExitStack() as stack:
        sockets, caches = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wc"))) for _ in range(2)
        )
        sockets.chmod(0o755)
        caches.chmod(0o1777)  # as under Kubernetes
        before = used_bytes()
        own = "--cache-dir", caches, "--status-address", address, "--any-user"
        keeper = stack.enter_context(Keeper(model, sockets, *flags, *own, env=keyed())).ready()
        env = {"WEIGHTCACHE_SOCKET_DIR": str(sockets), "WEIGHTCACHE_CACHE_DIR": str(caches)}
        taken = used_bytes() - before
        yield SimpleNamespace(
            model=model,
            draft=draft,
            flags=flags,
            keeper=keeper,
            taken=taken,
            caches=caches,
            address=address,
            env=env,
        )
    shutil.rmtree(folder)


def built(folder):
    """Compiler outputs, with what a rebuild would change."""
    suffixes = (".so", ".o", ".cubin", ".ptx")
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in suffixes}


def test_once_ready_vmm_holds_little_beyond_the_weights(tuned):
    status = tuned.keeper.status()
    print(tuned.keeper.command("status").stdout)
    assert verdicts(status)["Autotuned"] == (True, "Tuned")
    assert [shard.tuning.entries for shard in status.shards] == ENTRIES
    assert all(shard.tuning.profiled > shard.tuning.entries for shard in status.shards)
    assert verdicts(status)["WorkspaceReleased"] == (True, "BuilderExited")
    for shard in status.shards:
        assert shard.clean_up.before_bytes > 500 * MIB
        assert shard.clean_up.after_bytes == 0
    assert re.search(rb"weightcache_overhead_bytes{.*} 0.0", metrics.render(status))
    overhead = tuned.taken - sum(shard.resident_bytes for shard in status.shards)
    print(f"{overhead / MIB:.1f} MiB beyond the weights")
    assert 0 <= overhead <= 16 * MIB


@pytest.mark.usefixtures("as_root")
def test_a_fresh_engine_of_another_user_hits_every_shape_and_compiles_nothing(tuned, engine, tmp_path):
    before = built(tuned.caches)
    user = engine(PLAIN_FLASHINFER, tuned.env | {"HOME": str(tmp_path)})
    user.run("os.setgid(1001); os.setuid(1001)")
    assert user.run(f"multiply('model', {COUNTS})") == [ENTRIES[0], ENTRIES[0], 0]
    assert user.run(f"multiply('draft', {COUNTS})") == [ENTRIES[1], ENTRIES[1], 0]
    assert user.run("multiply('draft', [4096])") == [0, 2, 0]
    (module,) = user.run("modules()")
    assert Path(module) in before
    assert (built(tuned.caches), built(tmp_path)) == (before, {})


def test_a_seeded_keeper_profiles_no_tactic(tuned, serve):
    flags = *tuned.flags, "--engine", "safetensors", "--seed-from", tuned.address
    status = serve(tuned.model, *flags, transport="ipc", env=keyed()).ready().status()
    print({each.stage: round(each.seconds, 1) for each in status.stage_times})
    assert verdicts(status)["Autotuned"] == (True, "Seeded")
    assert [(shard.tuning.entries, shard.tuning.profiled) for shard in status.shards] == [
        (at, 0) for at in ENTRIES
    ]


def test_the_budget_is_a_disk_loads(tuned, engine):
    disk, user = engine(TRANSFORMERS), engine(TRANSFORMERS, tuned.env)
    disk.begin(f"model = AutoModelForCausalLM.from_pretrained('{tuned.model}').cuda()")
    user.run("model = weightcache.from_pretrained(AutoModelForCausalLM)")
    disk.result()
    weights = "torch.cuda.memory_allocated() + weightcache.external_bytes('cuda')"
    # The rotary buffers are both cached and copied.
    assert user.run(weights) - disk.run(weights) == user.run("torch.cuda.memory_allocated()") == 1024


def test_a_functions_own_products_and_compiled_code_are_reused(tuned, serve, engine):
    flags = "--cache-dir", tuned.caches, *warm_up("compile_and_multiply")
    for expected in ("Tuned", "Cached"):
        keeper = serve(tuned.draft, *flags, transport="vmm").ready()
        tuning = keeper.status().shards[0].tuning
        assert (tuning.verdict.reason, tuning.entries) == (expected, ENTRIES[1] + 1)
        if expected == "Tuned":
            keeper.stop()
    before = built(tuned.caches)
    assert any(path.suffix == ".cubin" for path in before)
    env = {"WEIGHTCACHE_CACHE_DIR": str(tuned.caches), "PYTHONPATH": python_path(FUNCTIONS.parent)}
    user = engine("import torch._dynamo, warm_ups", env)
    user.run("warm_ups.compiled_norm(weightcache.attach().tensors['0.weight']); None")
    counters = user.run("dict(torch._dynamo.utils.counters['inductor'])")
    assert (counters.get("fxgraph_cache_hit"), counters.get("fxgraph_cache_miss")) == (1, None)
    assert built(tuned.caches).keys() == before.keys()


def test_with_ipc_no_workspace_remains_and_without_the_clean_up_one_does(tuned, serve, tmp_path):
    flags = "--engine", f"{FUNCTIONS}:run_kernels_while_loading", "--autotune", "off"
    env = {"WEIGHTCACHE_CACHE_DIR": str(tuned.caches)}
    before = used_bytes()
    keeper = serve(tuned.draft, *flags, transport="ipc", env=env).ready()
    (shard,) = keeper.status().shards
    print(shard.clean_up.verdict.message)
    assert shard.clean_up.verdict.reason == "ExporterIdle"
    freed = shard.clean_up.before_bytes - shard.clean_up.after_bytes
    assert freed >= (40 + 2 * 32) * MIB  # FlashInfer's, and cuBLAS's for two streams
    assert abs(used_bytes() - before - shard.resident_bytes - shard.clean_up.after_bytes) <= 16 * MIB
    keeper.stop()
    eventually(lambda: used_bytes() <= before)

    (tmp_path / "sitecustomize.py").write_text(
        "from weightcache_daemon.builder.warmup import sweep; sweep.free_workspaces = lambda: None"
    )
    done = serve(
        tuned.draft, *flags, transport="ipc", env=env | {"PYTHONPATH": python_path(tmp_path)}
    ).finished()
    print(last_line(done))
    assert last_line(done).startswith("weightcache: WorkspaceHeld: the builder still holds")
