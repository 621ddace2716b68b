import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcache
from tests.support import custom_engine
from tests.support.pauses import python_path
from tests.support.processes import assert_one_line_failure, eventually, is_running
from tests.support.transports import descriptor_transports, every_transport
from tools.sandbox import ROOT


@pytest.fixture
def folder(tmp_path):
    save_file({"weight": torch.arange(16.0).reshape(4, 4)}, tmp_path / "model.safetensors")
    return tmp_path


@every_transport
def test_a_published_module_comes_back_whole(serve, folder, transport):
    flags = "--engine", f"{custom_engine.__file__}:build", "--tensor-parallel", 2
    keeper = serve(folder, *flags, transport=transport).ready()
    for rank in (0, 1, 1):
        cache = weightcache.attach(keeper.folder, rank=rank, wanted=weightcache.Wanted(model=str(folder)))
        with torch.device("meta"):
            blank = custom_engine.Scaled()
        module = cache.assign(blank)
        expected = custom_engine.Scaled().load(load_file(folder / "model.safetensors"), rank)
        assert torch.equal(module(torch.ones(4, device=cache.device)).cpu(), expected(torch.ones(4)))
        assert (module.calls.item(), module.scale.item(), module.nothing.shape) == (1, 2, (0, 3))
        assert module.second.weight is module.first.weight
        assert (module.turned.stride(), module.turned.data_ptr()) == (
            (1, 4),
            module.first.weight.data_ptr() + 4,
        )
        shared = {name for name, each in cache.tensors.items() if cache.holds(each)}
        assert shared == {"first.weight", "second.weight", "turned"}
    assert cache.manifest.engine_data == {"note": "hello"}

    wanted = weightcache.Wanted(kv_cache_dtype="auto", kernel_backends={"moe": "triton"}, engine_version="7")
    with pytest.raises(weightcache.CacheMissError) as raised:
        weightcache.attach(keeper.folder, rank=0, wanted=wanted)
    assert str(raised.value).endswith(
        ": kv_cache_dtype: wanted auto, cached fp8; kernel_backends.moe: wanted triton, cached cutlass"
    )
    with pytest.raises(
        weightcache.CacheMissError, match=r"needs weight of shape \[2, 2\], and the cache has none"
    ):
        cache.assign(torch.nn.Linear(2, 2))


@descriptor_transports
def test_a_rank_that_fails_stops_the_others(serve, folder, transport):
    flags = "--engine", "tests.support.custom_engine:fail_on_rank_one", "--tensor-parallel", 2
    keeper = serve(folder, *flags, transport=transport, env={"PYTHONPATH": python_path(ROOT)})
    assert_one_line_failure(keeper.finished(), "InvalidModel", "rank 1 gives up")
    assert not is_running(int((folder / "rank 0").read_text()))


def test_a_file_that_python_cannot_import_by_its_name_is_refused(serve, folder):
    (folder / "engine.v2.py").write_text("def build(request): return request.tensors")
    keeper = serve(folder, "--engine", f"{folder}/engine.v2.py:build")
    assert_one_line_failure(keeper.finished(), "InvalidSettings", "engine.v2.py has a dot in its name")


def test_a_builders_child_neither_hides_its_death_nor_outlives_it(serve, folder):
    keeper = serve(folder, "--engine", f"{custom_engine.__file__}:die_and_leave_a_child")
    assert_one_line_failure(keeper.finished(), "BuilderFailed", "exited with status 3")
    eventually(lambda: not is_running(int((folder / "child").read_text())))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ([torch.ones(1)], "a module or a dict of tensors, not a list"),
        ({}, "no tensor to publish"),
        (torch.nn.Linear(1, 1, device="meta"), "weight is on the meta device"),
        ({"a": torch.eye(2).to_sparse()}, "not one block of plain values"),
    ],
)
def test_what_cannot_be_published_is_refused(module, message):
    with pytest.raises(weightcache.InvalidModelError, match=message):
        weightcache.publish(module)
