"""The diffusers example, against a real keeper. The CPU stands in for the GPU."""

import gc
import os
import runpy
import subprocess
import sys
import weakref

import pytest
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image

import weightcache
from tests.support.host_tier import NoSharedOperands, cpu_standing_in_for_gpu
from tests.support.pipelines import EXAMPLE, save_pipeline, serve_arguments
from tests.support.processes import Keeper

pytestmark = pytest.mark.xdist_group("one pipeline")
example = runpy.run_path(str(EXAMPLE))
build, draw = example["build"], example["draw"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.fixture(scope="module")
def keeper(folder, tmp_path_factory):
    model, *flags = serve_arguments(folder)
    with Keeper(model, tmp_path_factory.mktemp("s"), "--device", "cpu", *flags) as keeper:
        yield keeper.ready()


@pytest.fixture(scope="module")
def from_disk(folder):
    return StableDiffusionPipeline.from_pretrained(folder)


def attach(keeper, on_host):
    caches = {name: weightcache.attach(keeper.folder, component=name) for name in example["COMPONENTS"]}
    with cpu_standing_in_for_gpu():
        return caches | {name: weightcache.attach(keeper.folder, component=name) for name in on_host}


@pytest.mark.parametrize("on_host", [(), ("vae",), ("model", "text_encoder", "vae")])
def test_any_placement_draws_what_a_load_from_disk_does(keeper, from_disk, on_host):
    caches = attach(keeper, on_host)
    pipeline = build(caches)
    with NoSharedOperands(*(caches[name] for name in on_host)):
        image = draw(pipeline, "a cat", 32, 2, "pt")
    assert torch.equal(image, draw(from_disk, "a cat", 32, 2, "pt"))
    assert not torch.equal(image, draw(pipeline, "a dog", 32, 2, "pt"))
    assert {name for name, cache in caches.items() if cache.moved_bytes} == set(on_host)


def test_the_warm_up_runs_once_for_all_components_and_keeps_nothing(keeper):
    caches = attach(keeper, example["COMPONENTS"])

    def warm_up(caches, name):
        example["warm_up"](weightcache.WarmUpRequest(caches[name], name, 0, 1, 8, 1000, caches))
        return [cache.moved_bytes > 0 for cache in caches.values()]

    assert warm_up(caches, "vae") == [False] * 3
    assert warm_up(caches, "model") == [True] * 3
    tensors = [weakref.ref(each) for cache in caches.values() for each in cache.tensors.values()]
    gc.disable()
    try:
        del caches
        assert not any(each() is not None for each in tensors)
    finally:
        gc.enable()


def test_the_script_saves_the_image(keeper, from_disk, tmp_path):
    command = [sys.executable, EXAMPLE, "a cat", "--side=32", "--steps=2", f"--out={tmp_path}/cat.png"]
    subprocess.run(command, check=True, env={**os.environ, "WEIGHTCACHE_SOCKET_DIR": str(keeper.folder)})
    with Image.open(tmp_path / "cat.png") as saved:
        assert saved.tobytes() == draw(from_disk, "a cat", 32, 2).tobytes()


def test_a_missing_part_is_named(keeper, tmp_path):
    caches = attach(keeper, ())
    with pytest.raises(weightcache.ModelNotFoundError, match=r"has no tokenizer; .* --folder"):
        build(caches, tmp_path)
    with pytest.raises(weightcache.CacheMissError, match=r"has no 'text_encoder'; .* --component"):
        build({"model": caches["model"]})
