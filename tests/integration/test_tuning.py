"""Tuning's outcomes, with a stand-in for FlashInfer."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import save_file

import weightcache
from tests.support.models import save_constant
from tests.support.pauses import python_path
from tests.support.processes import assert_one_line_failure
from tests.support.tuning import calls, last_line, save_layers, stand_in, verdicts, warm_up

LAYERS = """
    import flashinfer
    from weightcache.tuning.flashinfer import linear, watching

    def hits(cache, counts):
        with watching() as seen:
            for name in (name for name in cache.tensors if name.endswith("weight")):
                weight, bias = cache.tensors[name], cache.tensors.get(name.replace("weight", "bias"))
                for count in counts:
                    linear(weight.new_ones(count, weight.shape[1]), weight, bias)
        return seen.hits, seen.misses, seen.profiled
"""


@pytest.fixture
def file(tmp_path):
    return save_layers(tmp_path / "model.safetensors", (16, 8), (8, 16), (8, 8))


def tunings(keeper):
    shards = keeper.status().shards
    return [(each.tuning.verdict.reason, each.tuning.entries, each.tuning.profiled) for each in shards]


def test_every_component_is_tuned_once_and_engines_hit(serve, engine, file, tmp_path, cache_dir):
    draft = save_layers(tmp_path / "draft.safetensors", (4, 8), (4, 8))
    flags = "--component", f"draft={draft}", "--max-tokens", 3, "--autotune", "Required"
    user = engine(LAYERS, stand_in())
    keeper = serve(file, *flags, env=stand_in()).ready()
    assert verdicts(keeper.status())["Autotuned"] == (True, "Tuned")
    assert tunings(keeper) == [("Tuned", 9, 9), ("Tuned", 6, 6)]  # each shape at 1, 2 and 4 tokens
    stages = json.loads(keeper.command("status", "--json").stdout)["stage_seconds"]
    assert list(stages) == ["Starting", "Loading", "Filling", "Tuning", "Releasing"]

    assert user.run("cache = weightcache.attach(); hits(cache, [1, 2, 4])") == [9, 0, 0]
    assert user.run("hits(weightcache.attach(component='draft'), [1, 2, 4, 8])") == [6, 2, 0]
    user.kill()
    assert keeper.stop().stderr == ""

    target, second = sorted(cache_dir.glob("tables/*/*"), key=lambda path: -path.stat().st_size)
    assert target.stat().st_mode & 0o777 == 0o644
    table = json.loads(second.read_text())
    second.write_text(json.dumps(dict(list(table.items())[:-1])))  # it still loads
    again = serve(file, *flags, env=stand_in()).ready()
    assert tunings(again) == [("Cached", 9, 0), ("Tuned", 6, 6)]
    assert "an entry for 5 of 6 products" in again.stop().stdout
    assert json.loads(second.read_text()) == table


def test_a_functions_own_products_are_tuned_once_too(serve, file):
    for expected in [("Tuned", 4, 4), ("Cached", 4, 0)]:
        keeper = serve(file, "--max-tokens", 1, *warm_up("own_product"), env=stand_in()).ready()
        assert tunings(keeper) == [expected]
        keeper.stop()


def test_a_function_whose_products_yield_no_entry_leaves_no_table(serve, tmp_path, cache_dir):
    save_file(
        {"0.weight": torch.ones(2), "experts": torch.ones(2, 2, 2)}, file := tmp_path / "other.safetensors"
    )
    keeper = serve(file, *warm_up("own_product"), env=stand_in(STAND_IN_FAULT="silent")).ready()
    assert verdicts(keeper.status())["Autotuned"] == (False, "TuningFailed")
    assert list(cache_dir.glob("tables/*/*")) == []


def test_a_flashinfer_that_cannot_be_imported_is_not_the_functions_fault(serve, tmp_path):
    env = stand_in(STAND_IN_FAULT="import", WARM_UP_FOLDER=str(tmp_path))
    keeper = serve(save_constant(tmp_path / "float32.safetensors", 1), *warm_up("record"), env=env).ready()
    assert verdicts(keeper.status())["Autotuned"] == (False, "TuningFailed")
    assert len(calls(tmp_path)) == 1


def test_a_failure_or_a_lost_table_is_made_good_with_no_load(serve, tmp_path, cache_dir):
    tensors = {"0.weight": torch.ones(4, 4).bfloat16(), "experts": torch.ones(2, 2, 2).bfloat16()}
    save_file(tensors, file := tmp_path / "experts.safetensors")
    keeper = serve(file, "--max-tokens", 1, env=stand_in(STAND_IN_FAULT="crash")).ready()
    survivor = weightcache.attach(keeper.folder)
    keeper.stop(signal.SIGKILL)
    keeper = serve(file, "--max-tokens", 1, env=stand_in()).ready()
    assert tunings(keeper) == [("Tuned", 1, 1)]
    shutil.rmtree(cache_dir)
    assert keeper.command("reload").stdout == "model rank 0: unchanged\n"
    (shard,) = keeper.status().shards
    assert shard.key == survivor.manifest.key
    assert shard.tuning.verdict.message.endswith("for 1 of 2 weight matrices")
    assert len(list(cache_dir.glob("tables/*/*"))) == keeper.segments() == 1


def test_tuning_that_yields_no_entry_is_a_failure(serve, file, cache_dir):
    env = stand_in(STAND_IN_FAULT="silent")
    keeper = serve(file, "--max-tokens", 1, env=env).ready()
    assert verdicts(keeper.status())["Autotuned"] == (False, "TuningFailed")
    assert not weightcache.attach(keeper.folder).load_tuning()
    keeper.stop(signal.SIGKILL)
    done = serve(file, "--max-tokens", 2, "--autotune", "required", env=env).finished()
    assert_one_line_failure(
        done, "TuningFailed", "0 of 6 products (a tactic failed with RuntimeError: the timing"
    )
    assert list(cache_dir.glob("tables/*/*")) == []


def test_a_crash_while_tuning_costs_neither_the_weights_nor_the_warm_up(serve, file, tmp_path):
    env = stand_in(STAND_IN_FAULT="crash", WARM_UP_FOLDER=str(tmp_path))
    keeper = serve(file, *warm_up("record"), env=env).ready()
    assert verdicts(keeper.status())["Autotuned"] == (False, "TuningFailed")
    assert len(calls(tmp_path)) == 1
    assert keeper.children() == []
    assert weightcache.attach(keeper.folder).tensors["2.weight"].shape == (8, 8)


def test_a_timeout_is_survived_unless_tuning_is_required(serve, file):
    env = stand_in(STAND_IN_FAULT="hang")
    done = serve(file, "--warmup-timeout", 0.5, "--autotune", "required", env=env).finished()
    assert last_line(done).startswith(
        "weightcache: TuningTimedOut: autotuning is required: tuning did not finish"
    )
    keeper = serve(file, "--warmup-timeout", 0.5, env=env).ready()
    assert verdicts(keeper.status())["Autotuned"] == (False, "TuningTimedOut")
    assert keeper.children() == []


def test_a_skip_has_its_own_reason_and_never_reads_as_tuned(serve, file, tmp_path):
    no_package = tmp_path / "path"
    no_package.mkdir()
    (no_package / "sitecustomize.py").write_text(
        "import sys; sys.modules['flashinfer'] = None\n"
        "from weightcache_daemon.keeper.builds import preparation; preparation.gpu_ids = list"
    )
    for model, flags, env, reason in [
        (file, [], {}, "NoGPU"),
        (file, ["--autotune", "off"], stand_in(), "Disabled"),
        (file, [], {"PYTHONPATH": python_path(no_package)}, "NoFlashInfer"),
        (save_constant(tmp_path / "float32.safetensors", 1), [], stand_in(), "NothingToTune"),
    ]:
        keeper = serve(model, *flags, env=env).ready()
        assert verdicts(keeper.status())["Autotuned"] == (False, reason)
        keeper.stop()


def test_required_tuning_that_cannot_run_fails_before_the_load(serve, file):
    done = serve(file, "--autotune", "required").finished()
    assert_one_line_failure(done, "NoGPU", "autotuning is required")
    assert "Loading" not in done.stdout
