"""Auto placement, with real keepers, builders and warm-up functions."""

import json
import signal

import pytest

from tests.support import sized_warm_ups
from tests.support.processes import eventually
from tests.support.residency import MIB, any_gpu, stand_in_gpu

FUNCTIONS = sized_warm_ups.__file__
TWO_RANKS = "--tensor-parallel=2", f"--engine={FUNCTIONS}:build"


def serve(gpu, function, *flags, sizes=None, workload=100, cap=400):
    sizes = sizes or dict(model=8)
    tiers = [f"--tier={name}=auto" for name in sizes]
    stated = [f"--warmup={FUNCTIONS}:{function}"] * bool(function) + [f"--workload={workload}"] * bool(
        workload
    )
    return gpu.serve(sizes, *tiers, *stated, f"--gpu-memory={cap}MiB", *flags)


def tiers(keeper):
    return [(shard.key.component, shard.tier) for shard in keeper.status().shards if not shard.retired]


def calls(gpu):
    """Each one's size, and what was on the GPU."""
    return [tuple(json.loads(line)) for line in (gpu.folder / "calls").read_text().splitlines()]


def values(engine, *names):
    engine.run(f"caches = [weightcache.attach(component=name) for name in {names}]")
    return engine.run("[each.tensors['weight'].unique().item() for each in caches]")


@any_gpu
def test_what_saves_most_is_promoted_while_the_reserve_stands(gpu):
    # 1000 - 200 in reserve - (20 + 720) for the engine leaves 60: `often` and then not `model`.
    sizes = dict(model=40, often=30)
    keeper = serve(gpu, "linear", "--probe-size=400", sizes=sizes, workload=720, cap=1000).ready()
    assert tiers(keeper) == [("model", "Host"), ("often", "GPU")]
    assert calls(gpu) == [(400, []), (200, []), (400, ["often"]), (400, ["often"])]
    status = json.loads(keeper.command("status", "--json").stdout)
    placement = status["placement"]
    assert (placement["reason"], placement["reserve_bytes"]) == ("Promoted", 200 * MIB)
    assert placement["estimated_bytes"] == pytest.approx(770 * MIB, abs=4 * MIB)
    assert placement["measured_bytes"] == pytest.approx(450 * MIB, abs=4 * MIB)
    assert status["host_bytes"] == 70 * MIB
    assert values(gpu.engine(), "model", "often") == [1, 2]
    pin = "To pin this, set {tier: Host, components: [{name: often, tier: GPU}]} in the spec"
    for said in (placement["message"], keeper.command("status").stdout, keeper.stop().stdout):
        assert "moved often to the GPU; no room for model" in said
        assert pin in said


@stand_in_gpu
def test_explicit_tiers_stay_and_a_placement_outlasts_reloads_and_restarts(gpu):
    flags, sizes = ["--tier=fixed=host"], dict(model=8, fixed=1)
    keeper, engine = serve(gpu, "linear", *flags, sizes=sizes).ready(), gpu.engine()
    placed = [("model", "GPU"), ("fixed", "Host")]
    assert (tiers(keeper), values(engine, "model", "fixed")) == (placed, [1, 2])
    eventually(lambda: keeper.segments() == 2)
    keeper.stop(signal.SIGKILL)
    engine.run("del caches[0]")  # so `model` is loaded again, and only `fixed` can tell where it goes

    keeper = serve(gpu, "linear", *flags, sizes=sizes).ready()
    gpu.save("model", 8, 5)
    assert (values(engine, "model"), tiers(keeper)) == ([5], placed)
    assert keeper.status().placement.reason == "Promoted"
    assert calls(gpu)[4:] == [(100, ["model"])] * 2


@stand_in_gpu
@pytest.mark.parametrize(
    ("function", "probe", "workload", "sizes", "reason", "said"),
    [
        ("fails_in_a_library", 800, 100, [800, 400, 200, 100, 200, 200], "Promoted", "measured at size 100"),
        ("linear", 400, 400, [400, 200, 100, 200], "ProbeOutOfMemory", "out of GPU memory at size 400"),
        ("linear", 1600, 100, [1600, 800, 400, 200], "ProbeOutOfMemory", "out of GPU memory at size 400"),
    ],
)
def test_a_probe_that_runs_out_of_memory_is_halved(gpu, function, probe, workload, sizes, reason, said):
    placement = serve(gpu, function, f"--probe-size={probe}", workload=workload).ready().status().placement
    assert ([size for size, _ in calls(gpu)], placement.reason) == (sizes, reason)
    assert said in placement.message


@stand_in_gpu
def test_the_fullest_rank_decides_for_all(gpu):
    keeper = serve(gpu, "linear", *TWO_RANKS, workload=150).ready()  # rank 1 needs 320 of 320
    assert (tiers(keeper), keeper.status().placement.reason) == ([("model", "Host")] * 2, "NoRoom")


@any_gpu
def test_a_placement_that_does_not_hold_is_rolled_back(gpu):
    keeper = serve(gpu, "fails_once_promoted").ready()
    placement = keeper.status().placement
    assert (tiers(keeper), placement.reason) == ([("model", "Host")], "RolledBack")
    assert "OutOfMemoryError" in placement.message
    assert calls(gpu) == [(100, []), (50, []), (100, ["model"]), (100, [])]
    assert (values(gpu.engine(), "model"), keeper.segments(), keeper.children()) == ([1], 1, [])


@stand_in_gpu
@pytest.mark.parametrize("function", ["linear", "fails_once_promoted"])
def test_one_ranks_failure_rolls_every_rank_back(gpu, function):
    if function == "linear":
        gpu.fail("vmm-GPU-b", "OutOfMemory")
    keeper = serve(gpu, function, *TWO_RANKS).ready()
    assert (tiers(keeper), keeper.status().placement.reason) == ([("model", "Host")] * 2, "RolledBack")
    assert (calls(gpu)[-1], keeper.segments()) == ((100, []), 2)


@stand_in_gpu
@pytest.mark.parametrize(
    ("function", "said"), [("never_recovers", "broken for good"), ("raises", "no such layer")]
)
def test_a_failed_rollback_or_any_other_error_stops_the_start(gpu, function, said):
    done = serve(gpu, function).finished()
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("weightcache: WarmUpFailed: ")
    assert said in done.stderr.splitlines()[-1]
    assert ("Rolling back" in done.stdout) == (function == "never_recovers")


@stand_in_gpu
@pytest.mark.parametrize(
    ("function", "flags", "workload", "why"),
    [
        (None, [], None, "no workload is stated"),
        (None, [], 1, "no warm-up function"),
        (None, ["--no-promotion"], 1, "turned off"),
        ("compiles", [], 1, "runs torch.compile"),
    ],
)
def test_it_says_why_it_skips(gpu, function, flags, workload, why):
    keeper = serve(gpu, function, *flags, workload=workload).ready()
    assert (tiers(keeper), keeper.status().placement.reason) == ([("model", "Host")], "Skipped")
    assert why in keeper.status().placement.message


@any_gpu
def test_a_compiled_model_is_skipped_though_it_ran_eagerly_on_the_host(gpu):
    placement = serve(gpu, "compiles_the_model", workload=1).ready().status().placement
    assert (placement.reason, "runs torch.compile" in placement.message) == ("Skipped", True)


@stand_in_gpu
def test_a_quantized_model_is_skipped(gpu):
    (gpu.folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    gpu.save("model", 1, 1)
    keeper = gpu.serve_model(gpu.folder, "--tier=auto", "--workload=1", f"--warmup={FUNCTIONS}:linear")
    assert "model is quantized" in keeper.ready().status().placement.message
    assert calls(gpu) == [(1, [])]
