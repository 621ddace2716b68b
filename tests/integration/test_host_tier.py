"""The host tier's hooks, on real keepers. The CPU stands in for the GPU."""

import copy
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import weightcache
from tests.support import custom_engine
from tests.support.host_tier import NoSharedOperands, cpu_standing_in_for_gpu, is_on_host, mappings_of
from tests.support.models import PROMPT, SMALL_DECODER, greedy
from tests.support.processes import Keeper
from weightcache.memory import devices
from weightcache.memory.host_tier.copies import Copy

pytestmark = pytest.mark.xdist_group("one keeper for the host tier")
either_way = pytest.mark.parametrize("offload", ["layers", "whole"])
LAYER_BYTES = 16 * 16 * 4


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
        self.bias = nn.Parameter(torch.randn(16))

    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x)
        return x + self.bias


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL_DECODER | {"num_hidden_layers": 5}, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    save_file(Routed().state_dict(), folder / "routed.safetensors")
    save_file({"weight": torch.arange(16.0).reshape(4, 4)}, folder / "scaled.safetensors")
    save_file({"weight": torch.ones(16, 16).bfloat16()}, folder / "halved.safetensors")
    return folder


@pytest.fixture(scope="module")
def keeper(folder, tmp_path_factory):
    flags = [f"--component={name}={folder / name}.safetensors" for name in ("routed", "scaled", "halved")]
    flags += ["--device=cpu", f"--engine=scaled={custom_engine.__file__}:build"]
    with Keeper(folder / "llama", tmp_path_factory.mktemp("s"), *flags) as keeper:
        yield keeper.ready()


@pytest.fixture
def attach(keeper):
    return cpu_standing_in_for_gpu()(partial(weightcache.attach, keeper.folder))


@pytest.fixture
def load(keeper):
    def load(**options):
        with cpu_standing_in_for_gpu():
            model = weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=keeper.folder, **options)
        return model, weightcache.attachment_of(model)

    return load


@pytest.fixture(scope="module")
def resident(keeper):
    return weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=keeper.folder)


@pytest.fixture
def blocks():
    """Watches the device's memory: the sizes that are held, the most at once, and a copy that is to fail."""
    seen, start = mock.Mock(held={}, peak=0, started=0, fail_at=None), Copy._start

    def watched(self, pieces):
        seen.started += 1
        if seen.started == seen.fail_at:
            raise torch.OutOfMemoryError("no room")
        seen.held[seen.started] = len(self._block)
        weakref.finalize(self._block.untyped_storage(), seen.held.pop, seen.started)
        seen.peak = max(seen.peak, sum(seen.held.values()))
        start(self, pieces)

    with mock.patch.object(Copy, "_start", watched):
        yield seen


def blank(kind):
    with torch.device("meta"):
        return kind()


def size(module):
    return sum(each.nbytes + -each.nbytes % 512 for each in module.parameters())


@either_way
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_outputs_are_the_resident_ones(load, resident, offload, mode):
    model, cache = load(offload=offload, device_map="cpu")
    expected = resident(PROMPT).logits, greedy(resident)
    assert cache.moved_bytes == 0
    with mode(), NoSharedOperands(cache):
        assert torch.equal(model(PROMPT).logits, expected[0])
        assert cache.moved_bytes == size(model)
        assert greedy(model) == expected[1]
    assert is_on_host(model, cache)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_layers_keep_two_and_the_rest_on_the_device(load, blocks):
    model, _ = load()
    greedy(model)
    assert (blocks.peak, blocks.held) == (size(model) - 3 * size(model.model.layers[0]), {})


def test_whole_moves_once_for_all_of_generate(load):
    model, cache = load(offload="whole")
    greedy(model)
    assert cache.moved_bytes == size(model)


def test_the_next_layer_is_on_its_way_while_one_runs(load, blocks):
    (model, _), started = load(), []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: started.append(blocks.started))
    model(PROMPT)
    assert started == [3, 4, 5, 6, 6]


def test_a_write_that_cannot_go_to_a_private_copy_is_refused(load, resident):
    model, _ = load()
    with pytest.raises(weightcache.SettingsError, match=r"embed_tokens.weight is shared .* mode='copy'"):
        model.load_state_dict(resident.state_dict())
    assert greedy(model) == greedy(resident)


@either_way
def test_a_part_can_be_called_by_itself(load, resident, offload):
    def parts(model):
        hidden = model.get_input_embeddings()(PROMPT)
        mlp = model.model.layers[2].mlp
        return [
            mlp(hidden),
            mlp.up_proj.forward(hidden),
            model.model(PROMPT, output_hidden_states=True)[2][1],
        ]

    (model, cache), expected = load(offload=offload), parts(resident)
    with NoSharedOperands(cache):
        assert all(map(torch.equal, parts(model), expected))
    assert is_on_host(model, cache)


def test_layers_may_be_skipped_repeated_and_reordered(attach, folder, blocks):
    cache, expected, x = attach(component="routed"), Routed(), torch.ones(16)
    expected.load_state_dict(load_file(folder / "routed.safetensors"))
    model = cache.assign(blank(Routed))
    with NoSharedOperands(cache):
        for route in ([0, 1, 2, 3], [1, 1, 3, 1], [], [2], [3, 0, 2]):
            assert torch.equal(model(x, route), expected(x, route))
        assert torch.equal(model.layers[1:3](x), expected.layers[1:3](x))
    assert (blocks.peak, blocks.held) == (512 + 2 * LAYER_BYTES, {})


def test_an_order_is_learnt(attach):
    cache = attach(component="routed")
    model = cache.assign(blank(Routed))
    model(torch.ones(16), [2, 1, 0, 3])
    before = cache.moved_bytes
    model(torch.ones(16), [2, 1, 0, 3])
    assert cache.moved_bytes - before == 512 + 4 * LAYER_BYTES


def test_views_and_ties_move_and_writes_are_kept(attach, folder):
    cache, seen = attach(component="scaled"), []
    module = cache.assign(blank(custom_engine.Scaled))
    expected = custom_engine.Scaled().load(load_file(folder / "scaled.safetensors"))

    def look(module, _):
        weight, turned = module.first.weight, module.turned
        seen.append((module.second.weight is weight, turned.stride(), turned.data_ptr() - weight.data_ptr()))

    module.register_forward_pre_hook(look)
    with NoSharedOperands(cache):
        assert all(torch.equal(module(torch.ones(4)), expected(torch.ones(4))) for _ in range(3))
    assert seen == [(True, (1, 4), 4)] * 3
    assert (module.calls.item(), module.scale.item(), cache.tensors["scale"].item()) == (3, 8, 8)


def test_a_weight_that_the_engine_replaces_stays(attach):
    model = attach(component="routed").assign(blank(Routed))
    own = model.bias = nn.Parameter(torch.ones(16))
    assert model(torch.ones(16), []).tolist() == [2] * 16
    assert model.bias is own
    model.layers[0].weight.data = 3 * torch.eye(16)
    assert model(torch.ones(16), [0]).tolist() == [4] * 16


@pytest.mark.parametrize(("offload", "copies"), [("layers", 6), ("whole", 1)])
def test_any_failed_move_leaves_the_model_on_the_host(load, resident, blocks, offload, copies):
    model, cache = load(offload=offload)
    for failing in range(1, copies + 1):
        blocks.fail_at = blocks.started + failing
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            model(PROMPT)
        assert (is_on_host(model, cache), blocks.held) == (True, {})
        assert torch.equal(model(PROMPT).logits, resident(PROMPT).logits)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_layer_does_so_too(load, resident, blocks, error):
    model, cache = load()
    with model.model.layers[2].mlp.register_forward_hook(mock.Mock(side_effect=error)), pytest.raises(error):
        model(PROMPT)
    assert (is_on_host(model, cache), blocks.held) == (True, {})
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(greedy, model).result(60) == greedy(resident)


def test_threads_take_turns(load, resident):
    model, cache = load()

    def run(_):
        with NoSharedOperands(cache):
            return model(PROMPT).logits

    with ThreadPoolExecutor(4) as pool:
        assert all(map(resident(PROMPT).logits.equal, pool.map(run, range(12))))
    assert is_on_host(model, cache)


def test_another_assign_replaces_the_hooks(attach, keeper):
    first, second, model = attach(component="routed"), attach(component="routed"), blank(Routed)
    for cache in (first, first, second, second):
        cache.assign(model)(torch.ones(16), range(4))
        assert (type(model).__name__, type(model).__bases__) == ("Routed", (Routed,))
    assert first.moved_bytes == second.moved_bytes == 2 * size(model)

    plain = weightcache.attach(keeper.folder, component="routed")
    plain.assign(model, offload="whole")(torch.ones(16), range(4))
    assert (type(model), plain.moved_bytes, plain.runs_on) == (Routed, 0, plain.device)


def test_a_warm_up_function_gets_the_hooks(attach, resident):
    cache = attach()
    model = weightcache.WarmUpRequest(cache, "model", 0, 1, 8).model(AutoModelForCausalLM, offload="whole")
    assert (greedy(model), cache.moved_bytes) == (greedy(resident), size(model))


def test_the_device_is_the_one_that_it_runs_on(load, attach):
    """Here the meta device stands in, as it differs from the host."""
    with mock.patch.object(devices, "torch_name", return_value="meta") as asked:
        cache = attach(component="routed")
        asked.assert_not_called()
        routed = cache.assign(blank(Routed))
        (model, _), (copied, private) = load(device_map="meta"), load(mode="copy")
        with pytest.raises(weightcache.CacheMissError, match="device_map asks for cpu"):
            load(device_map="cpu")
    assert (cache.device.type, cache.runs_on.type, private.device.type) == ("cpu", "meta", "meta")
    assert model.device == model.model.device == model.model.rotary_emb.inv_freq.device == cache.runs_on
    assert (model.lm_head.weight.is_cpu, copied.lm_head.weight.is_meta) == (True, True)
    assert routed(x=torch.ones(16), route=[0]).is_meta


def test_copy_mode_needs_no_hooks(load, resident):
    model, cache = load(mode="copy")
    assert (type(model), greedy(model), cache.moved_bytes) == (type(resident), greedy(resident), 0)


def test_a_compiled_model_runs_eagerly(attach):
    cache = attach(component="routed")
    model, x = cache.assign(blank(Routed)), torch.ones(16)
    graphs = []
    compiled = torch.compile(
        lambda x: model(x, range(4)), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert torch.equal(compiled(x), model(x, range(4)))
    assert (graphs, cache.moved_bytes) == ([], 2 * size(model))


def test_what_would_undo_the_tier_is_refused(load):
    model, cache = load()
    assert is_on_host(model.to(model.device).float(), cache)
    with pytest.raises(weightcache.SettingsError, match=r"cannot become torch.float16 on cpu; .*--dtype"):
        model.half()
    with pytest.raises(weightcache.SettingsError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(weightcache.SettingsError, match="'layers' or 'whole', not 'leaves'"):
        load(offload="leaves", fallback=True)
    assert is_on_host(model, cache)


def test_a_dropped_model_lets_go_of_its_mapping_at_once(attach):
    cache = attach(component="routed")
    model = cache.assign(blank(Routed))
    model(torch.ones(16), range(4))
    assert [each["permissions"] for each in mappings_of(cache)] == ["r--s"]
    segment = weakref.ref(cache.segments[0])
    gc.disable()
    try:
        del model, cache
        assert segment() is None
    finally:
        gc.enable()


def test_without_a_shared_mapping_it_warns_once_and_works(attach, caplog):
    with mock.patch.object(os, "open", side_effect=FileNotFoundError("no /proc")):
        cache = attach(component="routed")
    assert not caplog.records
    first, second = (cache.assign(blank(Routed))(torch.ones(16), range(4)) for _ in range(2))
    assert torch.equal(first, second)
    (warning,) = caplog.messages
    assert warning.startswith("cannot pin the weights of 'routed' (no shared mapping: no /proc)")
