"""The parts of the vLLM plugin that need no vLLM. tests/engines runs it in a real one."""

import argparse
import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from image import packages
from tests.support.processes import cli, run_engine
from weightcache import CacheMissError, SettingsError, vllm_plugin
from weightcache.adapters import blanks
from weightcache.adapters.flashinfer import Activity
from weightcache.adapters.slots import slots
from weightcache.adapters.vllm import weights
from weightcache.terms import patience
from weightcache_daemon.cli import components
from weightcache_daemon.engines.vllm_plugin import arguments_for
from weightcache_daemon.settings import Config, Settings
from weightcache_daemon.warmup.vllm_tuning import judge


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 3))
        self.tied = self.weight
        self.register_buffer("table", torch.arange(3), persistent=False)
        self.scale = torch.tensor(2.0)
        self.kv_cache = (torch.tensor([]),)  # as in vLLM's Mamba layers
        self.backend = SimpleNamespace(slopes=[torch.ones(4)], owner=self)


def is_part(value):
    return isinstance(value, SimpleNamespace)


def cached():
    model = Model()
    tensors = {each.name: each.tensor.detach() for each in slots(model)}
    return tensors | {each.name: each.content for each in blanks.nooks(model, is_part)}


def filled(tensors, device="meta"):
    with torch.device(device):
        model = Model()
    blanks.fill(model, tensors, is_part)
    blanks.check_filled(model, tensors, is_part)
    return model


def test_a_blank_model_gets_every_tensor_with_no_copy():
    model = filled(tensors := cached())
    assert model.tied is model.weight
    assert model.weight.data_ptr() == tensors["weight"].data_ptr()
    assert model.backend.slopes[0] is tensors["backend/slopes/0"]


@pytest.mark.parametrize("name", ["weight", "table", "scale", "backend/slopes/0"])
def test_a_tensor_that_the_cache_lacks_is_a_miss(name):
    tensors = cached()
    del tensors[name]
    with pytest.raises(CacheMissError, match=f"no values for {name} of Model"):
        filled(tensors)


def test_a_weight_that_the_cache_lacks_is_a_miss_on_a_real_device_too():
    with pytest.raises(CacheMissError, match="no values for weight"):
        filled({}, "cpu")


def test_a_helpers_tensor_of_another_shape_is_a_miss():
    with pytest.raises(CacheMissError, match="no values for backend/slopes/0"):
        filled(cached() | {"backend/slopes/0": torch.ones(5)})


def test_a_weight_that_is_transformed_again_is_a_miss():
    model = filled(tensors := cached())
    model.weight.data = model.weight.data.t()
    with pytest.raises(CacheMissError, match="has replaced the cached weight"):
        blanks.check_filled(model, tensors, is_part)


def test_a_layer_that_cannot_use_cached_weights_is_refused_in_our_terms():
    model = Model()
    model.quant_method = SimpleNamespace(supports_pre_processed_weights=True)
    weights._check_methods(model)
    model.quant_method.supports_pre_processed_weights = False
    with pytest.raises(SettingsError, match="cannot use cached weights"):
        weights._check_methods(model)


def test_a_weight_that_is_loaded_in_part_shows():
    blanks.marking(True)
    try:
        model = torch.nn.ParameterDict({name: torch.empty(4, dtype=torch.bfloat16) for name in "ab"})
    finally:
        blanks.marking(False)
    model["a"].data[:], model["b"].data[:3] = 1, 1
    assert blanks.unloaded(model) == ["b"]


def config(*engine_args, dtype=None):
    return Config("model", "/m", "", "vllm-plugin", dtype, (), False, "memfd", ("cpu", "cpu"), engine_args)


def test_the_builder_gives_vllm_the_model_and_the_ranks():
    assert arguments_for(config("--seed", "1", dtype="float16")) == [
        *("--seed", "1", "--model=/m", "--tensor-parallel-size=2"),
        *("--no-trust-remote-code", "--dtype=float16"),
    ]


@pytest.mark.parametrize(
    "word",
    ["--load-format=dummy", "--pipeline_parallel_size=2", "-dp=2", "--revision=main", "other/model"],
)
def test_the_builder_refuses_arguments_that_it_cannot_follow(word):
    with pytest.raises(SettingsError, match="does not take --engine-arg="):
        arguments_for(config(word))


def settings(*words, own=()):
    """With vLLM's words spelt as the operator spells them."""
    parser = argparse.ArgumentParser()
    components.add_arguments(parser)
    flags = ["--engine=model=vllm-plugin", *(f"--engine-arg=model={each}" for each in words), *own]
    return components.settings_from(parser.parse_args([*flags, "/m"]))


@pytest.mark.parametrize(
    ("words", "own", "fields"),
    [
        ("--tensor-parallel-size=2", "", dict(ranks=2)),
        ("--tensor_parallel_size 2", "--tensor-parallel=2", dict(ranks=2)),
        ("-tp 4 -tp 2", "", dict(ranks=2)),
        ("--dtype=bfloat16", "", dict(dtype="bfloat16")),
        ("--dtype bfloat16", "--dtype=auto", dict(dtype="bfloat16")),
        ("--dtype half", "--dtype=float16", dict(dtype="float16")),
        ("--dtype auto", "", {}),
        ("--trust-remote-code", "", dict(trust_remote_code=True)),
        ("--no-trust-remote-code", "", {}),
        ("--seed 1 --dtype float -O2", "", dict(dtype="float32", engine_args=("--seed", "1", "-O2"))),
    ],
)
def test_vllms_words_for_ranks_dtype_and_trust_become_settings(words, own, fields):
    assert settings(*words.split(), own=own.split()) == [Settings("/m", engine="vllm-plugin", **fields)]


@pytest.mark.parametrize(
    ("words", "own", "said"),
    [
        ("-tp 2", "--tensor-parallel=4", "--tensor-parallel is 4, and --engine-arg gives"),
        ("--dtype half", "--dtype=bfloat16", "--dtype is bfloat16, and --engine-arg gives"),
        ("--no-trust-remote-code", "--trust-remote-code", "--trust-remote-code is true, and"),
        ("-tp 0", "", "--tensor-parallel-size takes a number"),
        ("--dtype int8", "", "--dtype takes one of"),
        ("--trust-remote-code no", "", "takes no value"),
    ],
)
def test_vllms_words_that_clash_or_mean_nothing_are_refused(words, own, said):
    with pytest.raises(SettingsError, match=said):
        settings(*words.split(), own=own.split())


def test_vllms_words_reach_one_component_alone():
    target, draft = settings("--trust-remote-code", own=["--component=d=/d", "--engine=d=vllm-plugin"])
    assert (target.trust_remote_code, draft.trust_remote_code) == (True, False)


def launched(folder, flags="", words=()):
    """The arguments and the timeout that `launch --plugin` gives to a script that stands in for vLLM."""
    program = folder / "vllm"
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@" "$WEIGHTCACHE_TIMEOUT"\n')
    program.chmod(0o755)
    command = [program, "serve", "/m", f"--uds={folder}/http", *words]
    done = cli("launch", "--plugin", "--socket-dir", folder, *flags.split(), "--", *command)
    assert done.returncode == 0, done.stderr
    *arguments, timeout = done.stdout.splitlines()
    return arguments[3:], patience(timeout)


@pytest.mark.parametrize(("flags", "seconds"), [("", math.inf), ("--timeout=0", 0), ("--timeout=5", 5)])
def test_a_launched_engine_waits_for_its_keeper_as_long_as_it_is_told(socket_dir, flags, seconds):
    assert launched(socket_dir, flags) == (["--load-format=weightcache"], seconds)


def test_a_launch_replaces_another_loader_and_its_config(socket_dir):
    words = ["--load-format", "safetensors", "--model-loader-extra-config", '{"num_threads": 8}', "--seed=1"]
    assert launched(socket_dir, "--fallback", words)[0] == [
        *("--seed=1", "--load-format=weightcache", "--model-loader-extra-config.fallback=true")
    ]


@pytest.mark.parametrize(
    ("tuning", "running", "is_saved", "verdict"),
    [
        (Activity(profiled=9), Activity(hits=2), True, (True, "Tuned")),
        (Activity(), Activity(hits=2), True, (True, "Cached")),
        (Activity(), Activity(), False, (False, "NothingToTune")),
        (Activity(profiled=9), Activity(misses=2), True, (False, "TuningFailed")),
        (Activity(profiled=9), Activity(hits=2), False, (False, "TuningFailed")),
    ],
)
def test_autotuned_needs_entries_that_hit_and_are_saved(tuning, running, is_saved, verdict):
    found = judge(tuning, running, is_saved)
    assert (found.status, found.reason) == verdict


@pytest.mark.parametrize("options", [{"fallback": "false"}, {"socket_dir": "/x"}, "fallback"])
def test_unknown_options_are_refused(options):
    with pytest.raises(SettingsError, match="takes only"):
        vllm_plugin.Plugin(options)


def test_a_vllm_that_cannot_take_the_plugin_goes_on(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader", None)
    vllm_plugin.register()
    assert "--load-format weightcache is not available: ModuleNotFoundError" in caplog.text


def test_injected_packages_declare_the_plugin(tmp_path):
    packages.add_own_code(tmp_path)
    probe = """
        import importlib.metadata, json, sys
        (ours,) = importlib.metadata.distributions(path=sys.argv[1:])
        (point,) = ours.entry_points.select(group="vllm.general_plugins")
        print(json.dumps([point.name, point.load().__name__, sys.argv[1] in sys.path]))
    """
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "hook")}
    assert run_engine(probe, tmp_path / "common", env=env) == ["weightcache", "register", True]
