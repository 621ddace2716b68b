"""Recording a load and replaying it, with an engine of a few lines that quantizes after it reads."""

import os
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.support.processes import run_engine
from weightcache.engines.replay import recording, replaying
from weightcache.engines.replay.record import LoadRecord
from weightcache.engines.replay.steps import Conventions
from weightcache.errors import CacheMissError, InvalidModelError, UnprovenError

WIDTH = 128
INPUT = torch.linspace(-1, 1, WIDTH)


class Kernel:
    pass


class OtherKernel:
    pass


class Layer(torch.nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, width), requires_grad=False)
        self.offsets = torch.nn.Parameter(torch.empty(width, width, dtype=torch.int32), requires_grad=False)
        self.kernel, self.gain = kernel(), 1.0

    def quantize(self):
        self.scale = float(self.weight.abs().max()) / 127
        self.packed = (self.weight / self.scale).round().to(torch.int8).t()
        del self.weight

    def forward(self, values):
        return values @ (self.packed + self.offsets).float() * self.scale * self.gain


class Load:
    device = torch.device("cpu")
    conventions = Conventions(foreign=(), ignored=frozenset(), kernel_attributes=frozenset({"kernel"}))

    def __init__(self, width=WIDTH, kernel=Kernel, lacking=None, also=lambda model: None):
        self._width, self._kernel, self._lacking, self._also = width, kernel, lacking, also

    def request(self):
        return {}

    def run(self, on_built, processing):
        model = torch.nn.Sequential(*(Layer(self._width, self._kernel) for _ in range(3)))
        on_built(model, lambda: self._read(model), lambda: None)
        for layer in model:
            with processing(layer):
                layer.quantize()
        return model

    def _read(self, model):
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            rows = parameter[:-1] if name == self._lacking else parameter
            rows.copy_(torch.randn(rows.shape, generator=generator) * 3)
        model[1].gain = float(model[1].weight.mean())
        self._also(model)


def cache(load):
    made = recording.record(load)
    _, record = replaying.prove(load, made.record, made.weights)
    return made, LoadRecord.decode(record.encode())


def test_a_replay_computes_what_the_load_did_on_the_same_memory():
    made, record = cache(Load())
    model = replaying.replay(Load(), record, made.weights)
    assert torch.equal(model(INPUT), made.model(INPUT))
    assert [at.packed.data_ptr() for at in model] == [at.packed.data_ptr() for at in made.model]


@pytest.mark.parametrize("lacking", ["1.weight", "2.offsets"])
def test_one_row_that_the_checkpoint_lacks_is_found_in_numbers_and_in_integers(lacking, monkeypatch):
    monkeypatch.setattr(Layer, "quantize", lambda layer: None)
    with pytest.raises(InvalidModelError, match=rf"part of {lacking} \(1 in all\)"):
        recording.record(Load(lacking=lacking))


def test_code_that_only_the_load_sets_fails_the_proof():
    def add_hook(model):
        model[0].register_forward_hook(lambda *arguments: arguments[-1] * 2)

    with pytest.raises(UnprovenError, match=r"0\._hooks"):
        cache(Load(also=add_hook))


@pytest.mark.parametrize(
    "kind",
    [np.float32, np.float64, np.array, Fraction, lambda at: frozenset({at}), lambda at: np.bool_(at - 1)],
)
def test_data_that_only_the_load_sets_fails_the_proof_in_a_librarys_object(kind, monkeypatch):
    monkeypatch.setattr(Kernel, "__init__", lambda kernel: vars(kernel).update(factor=kind(1.0)))
    cache(Load())
    with pytest.raises(UnprovenError, match=r"0\.kernel\.factor is object"):
        cache(Load(also=lambda model: vars(model[0].kernel).update(factor=kind(2.0))))


def test_a_module_that_is_not_registered_gets_its_weights_and_its_state(monkeypatch):
    def hide(kernel):
        kernel.inner = deque([torch.nn.Linear(WIDTH, WIDTH), 0])

    def fill(model):
        model[0].kernel.inner[0].weight.data.normal_()
        model[0].kernel.inner[0].gain = model[0].kernel.inner[1] = 3

    monkeypatch.setattr(Kernel, "__init__", hide)
    made, record = cache(Load(also=fill))
    attached, number = replaying.replay(Load(), record, made.weights)[0].kernel.inner
    assert torch.equal(attached(INPUT), made.model[0].kernel.inner[0](INPUT))
    assert attached.gain == number == 3


@pytest.mark.parametrize(
    ("other", "named"), [(Load(width=2 * WIDTH), r"layers.*0\."), (Load(kernel=OtherKernel), "OtherKernel")]
)
def test_an_engine_that_would_build_other_layers_misses(other, named):
    made, record = cache(Load())
    with pytest.raises(CacheMissError, match=named):
        replaying.replay(other, record, made.weights)


def test_scratch_values_never_stand_in_for_a_weight():
    made, record = cache(Load())
    del made.weights["2.offsets"]
    with pytest.raises(CacheMissError, match=r"no values for 2\.offsets"):
        replaying.replay(Load(), record, made.weights)


def test_a_tensor_that_only_the_engine_derives_is_a_miss(monkeypatch):
    (made, record), quantize = cache(Load()), Layer.quantize

    def with_sums(layer):
        layer.sums = layer.weight.sum(0)
        quantize(layer)

    monkeypatch.setattr(Layer, "quantize", with_sums)
    with pytest.raises(CacheMissError, match=r"make 0\.sums"):
        replaying.replay(Load(), record, made.weights)


def test_another_class_with_the_same_weights_is_a_miss(monkeypatch):
    made, record = cache(Load())
    monkeypatch.setitem(globals(), "Layer", type("OtherLayer", (Layer,), {}))
    with pytest.raises(CacheMissError, match="OtherLayer"):
        replaying.replay(Load(), record, made.weights)


@pytest.mark.parametrize("own", ["", "max_split_size_mb:100", "large_segment_size_mb:64"])
def test_the_users_settings_for_torchs_allocator_come_back_after_a_replay(own):
    code = """
        import json, torch
        from weightcache.engines.replay.scratch import large_blocks_kept_whole
        with large_blocks_kept_whole():
            during = torch._C._accelerator_getAllocatorSettings()
        print(json.dumps([during, torch._C._accelerator_getAllocatorSettings()]))
    """
    during, after = run_engine(code, env=os.environ | dict(PYTORCH_ALLOC_CONF=own))
    assert (during, after) == (f"max_split_size_mb:32,{own}".rstrip(","), own)
