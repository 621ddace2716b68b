"""Parking and waking, with real keepers, builders and engines."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.engines import EngineError
from tests.support.pauses import Pause
from tests.support.processes import CLI, assert_one_line_failure, eventually
from tests.support.residency import MIB, any_gpu, stand_in_gpu

THREE = dict(model=8, second=8, third=8)
ROOM_FOR_TWO = "--gpu-memory=22MiB"


def parked(keeper):
    return [shard.key.component for shard in keeper.status().shards if shard.parked]


def attach(engine, component="model"):
    """The values that it finds."""
    engine.run(f"{component} = weightcache.attach(component={component!r})")
    return engine.run(f"{component}.tensors['weight'].unique().tolist()")


def let_go(keeper, engine, component="model"):
    engine.run(f"del {component}")
    eventually(
        lambda: not any(each.leases for each in keeper.status().shards if each.key.component == component)
    )


def begin(keeper, *words):
    command = [*CLI, *words, "--socket-dir", keeper.folder]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@any_gpu
def test_a_parked_component_stays_ready_and_an_attach_wakes_it(gpu):
    keeper, engine = gpu.serve(dict(model=5, draft=3)).ready(), gpu.engine()
    before = keeper.status().shards[0].key
    assert "model rank 0: now parked: 5.0MiB in" in keeper.command("park").stdout
    assert keeper.command("park", "model").stdout == "model rank 0: already parked\n"
    status = json.loads(keeper.command("status", "--json").stdout)
    assert status["ready"]
    assert [(each["tier"], each["parked"]) for each in status["shards"]] == [("GPU", True)] * 2
    assert not keeper.children()

    os.truncate(gpu.folder / "draft.safetensors", 0)  # so that only the parked copy can serve
    assert "draft rank 0: now awake: 3.0MiB in" in keeper.command("wake", "draft").stdout
    assert attach(engine) == [1]
    assert (parked(keeper), keeper.status().shards[0].key) == ([], before)
    assert_one_line_failure(keeper.command("park", "model"), "Leased", "model is in use")
    assert_one_line_failure(keeper.command("wake", "other"), "CacheMiss", "only 'model', 'draft'")
    assert "pageable" not in keeper.stop().stdout


@any_gpu
def test_the_least_recently_used_gives_way_and_a_leased_one_never(gpu):
    keeper, engine = gpu.serve(THREE, ROOM_FOR_TWO, "--parking").ready(), gpu.engine()
    assert (parked(keeper), keeper.status().host_bytes) == (["third"], 24 * MIB)
    assert attach(engine, "second") == [2]
    let_go(keeper, engine, "second")
    assert (attach(engine, "third"), parked(keeper)) == ([3], ["model"])
    assert (attach(engine, "second"), parked(keeper)) == ([2], ["model"])
    with pytest.raises(
        EngineError, match=r"model stays parked: it needs 8\.0MiB .* engines of second, third"
    ):
        attach(engine)
    let_go(keeper, engine, "second")
    assert (attach(engine), parked(keeper)) == ([1], ["second"])
    assert engine.run("third.tensors['weight'].unique().tolist()") == [3]


@any_gpu
def test_an_attach_that_races_a_park_gets_the_copy_on_the_gpu(gpu):
    pause = Pause(gpu.folder / "pause", "builder/move.py", "move", "return")
    keeper = gpu.serve(dict(model=2), pause=pause).ready()
    segments, parking = keeper.segments(), begin(keeper, "park")
    pause.reached()
    engine = gpu.engine()
    assert attach(engine) == [1]
    pause.resume()
    assert "model is in use" in parking.communicate()[1]
    assert (parked(keeper), engine.run("model.tensors['weight'].unique().tolist()")) == ([], [1])
    eventually(lambda: keeper.segments() == segments)


@stand_in_gpu
def test_an_idle_component_is_parked_and_a_leased_one_is_not(gpu):
    keeper = gpu.serve(dict(model=1, draft=1, host=1), "--park-after=0", "--tier=host=host").ready()
    eventually(lambda: parked(keeper) == ["model", "draft"])
    engine = gpu.engine()
    assert attach(engine) == [1]
    assert attach(engine, "draft") == [2]
    let_go(keeper, engine, "draft")
    eventually(lambda: parked(keeper) == ["draft"])
    assert_one_line_failure(keeper.command("park", "host"), "InvalidSettings", "lives in host memory")
    engine.kill()
    eventually(lambda: parked(keeper) == ["model", "draft"])


@stand_in_gpu
def test_no_rank_moves_unless_all_can(gpu):
    (gpu.folder / "own.py").write_text(
        "def build(request):\n    return {'weight': request.tensors['weight'] + request.rank}"
    )
    keeper = gpu.serve(dict(model=1), "--tensor-parallel=2", f"--engine={gpu.folder}/own.py:build").ready()
    for command, transport, left in [("park", "pinned", []), ("wake", "vmm", ["model"] * 2)]:
        fault = gpu.fail(f"{transport}-GPU-b", "OutOfMemory")
        assert_one_line_failure(keeper.command(command), "OutOfMemory", "the stand-in refuses")
        assert (parked(keeper), keeper.status().ready) == (left, True)
        eventually(lambda: keeper.segments() == 2)
        fault.unlink()
        assert keeper.command(command).stdout.count(" now ") == 2
    code = "[weightcache.attach(rank=rank).tensors['weight'].unique().item() for rank in (0, 1)]"
    assert gpu.engine().run(code) == [1, 2]


@stand_in_gpu
def test_a_wake_outlives_its_engines_patience_and_its_builders_death_loses_nothing(gpu):
    pause = Pause(gpu.folder / "pause", "builder/move.py", "move", "return")
    pause.resume()
    keeper, engine = gpu.serve(dict(model=1), pause=pause).ready(), gpu.engine()
    keeper.command("park")
    pause.rearm()
    waking = begin(keeper, "wake")
    os.kill(*pause.reached(), signal.SIGKILL)
    assert "model stays parked: the builder was killed" in waking.communicate()[1]
    with pytest.raises(EngineError, match="still in stage Waking"):
        engine.run("weightcache.attach(timeout=2)")
    pause.resume()
    eventually(lambda: not parked(keeper))
    assert attach(engine) == [1]


@stand_in_gpu
def test_memory_that_others_have_taken_makes_more_give_way(gpu):
    keeper = gpu.serve(THREE, "--parking").ready()
    keeper.command("park", "third")
    gpu.fail("vmm", "OutOfMemory")
    engine = gpu.engine()
    assert attach(engine) == [1]
    with pytest.raises(EngineError, match="third stays parked"):
        attach(engine, "third")
    assert parked(keeper) == ["second", "third"]


@stand_in_gpu
def test_a_parked_component_is_verified_and_reloaded(gpu):
    gpu.fail("pinned")
    keeper = gpu.serve(THREE, ROOM_FOR_TWO, "--parking").ready()
    assert keeper.command("verify").returncode == 0
    assert parked(keeper) == ["model"]
    assert keeper.command("reload").stdout.count("unchanged") == 3
    gpu.save("model", 8, 7)
    assert attach(gpu.engine()) == [7]
    assert len(parked(keeper)) == 1
    eventually(lambda: keeper.segments() == 3)
    assert "pageable memory, which is slower" in keeper.stop().stdout


@stand_in_gpu
def test_a_pipelines_warm_up_finds_its_parked_components(gpu):
    (gpu.folder / "own.py").write_text("def warm(request):\n    assert len(request.caches) == 2")
    keeper = gpu.serve(dict(model=1, vae=1), f"--warmup={gpu.folder}/own.py:warm").ready()
    keeper.command("park")
    gpu.save("model", 1, 7)
    assert attach(gpu.engine()) == [7]


@stand_in_gpu
def test_a_wake_that_fits_needs_no_park_to_succeed(gpu):
    keeper = gpu.serve(dict(model=10, second=10), ROOM_FOR_TWO, "--parking").ready()
    keeper.command("park", "second")
    gpu.fail("pinned", "OutOfMemory")
    assert (attach(gpu.engine(), "second"), parked(keeper)) == ([2], [])


@stand_in_gpu
def test_a_command_goes_on_past_a_component_that_refuses(gpu):
    keeper, engine = gpu.serve(THREE).ready(), gpu.engine()
    attach(engine, "second")
    done = keeper.command("park")
    assert_one_line_failure(done, "Leased", "second is in use")
    assert (done.stdout.count("now parked"), parked(keeper)) == (2, ["model", "third"])
    gpu.fail("vmm", "OutOfMemory")
    done = keeper.command("verify")
    assert_one_line_failure(done, "OutOfMemory", "model stays parked")
    assert done.stdout.startswith("second rank 0: ")


@stand_in_gpu
def test_components_that_are_woken_together_do_not_give_way_to_each_other(gpu):
    keeper = gpu.serve(THREE, ROOM_FOR_TWO, "--parking").ready()
    assert_one_line_failure(keeper.command("wake"), "OutOfMemory", "wake fewer at once")
    assert (keeper.command("wake", "third").returncode, len(parked(keeper))) == (0, 1)


@stand_in_gpu
def test_without_parking_all_must_fit(gpu):
    assert_one_line_failure(gpu.serve(THREE, ROOM_FOR_TWO).finished(), "OutOfMemory", "--tier or --parking")


def test_host_memory_cannot_be_parked(serve, assorted_file):
    done = serve(assorted_file).ready().command("park")
    assert_one_line_failure(done, "InvalidSettings", "no weights on a GPU")
