"""A real load beside cached tensors, with an engine of a few lines."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch

from tests.unit.test_replay import INPUT, WIDTH, Layer, Load
from weightcache.engines.replay import deferral
from weightcache.engines.replay.sharing import load_sharing
from weightcache.errors import CacheMissError


def from_disk(load):
    return load.run(lambda model, read, _: read(), nullcontext)


def tensors_of(model):
    return [each for layer in model for each in (layer.packed, layer.offsets)]


def addresses(model):
    return [each.data_ptr() for each in tensors_of(model)]


def test_equal_tensors_are_shared_and_only_one_layer_ever_has_memory():
    cached = from_disk(Load())
    model, passing_bytes = load_sharing(Load(), tensors_of(cached))
    assert addresses(model) == addresses(cached)
    assert torch.equal(model(INPUT), cached(INPUT))
    # The middle layer's weight is read while the checkpoint is, so it comes early.
    assert passing_bytes == 3 * WIDTH * WIDTH * 4


def test_a_view_that_is_shared_keeps_none_of_the_memory_that_it_was_made_from():
    model = load_sharing(Load(), tensors_of(cached := from_disk(Load()))).model
    assert [each.packed._base.data_ptr() for each in model] == [each.packed.data_ptr() for each in cached]


def test_a_tensor_that_differs_in_its_last_number_is_the_engines_own():
    expected, cached = from_disk(Load()), from_disk(Load())
    cached[2].offsets[-1, -1] += 1
    model = load_sharing(Load(), tensors_of(cached)).model
    assert list(map(int.__eq__, addresses(model), addresses(cached))) == [True] * 5 + [False]
    assert torch.equal(model(INPUT), expected(INPUT))


def test_a_load_that_would_pass_its_cap_is_a_miss(monkeypatch):
    cached = tensors_of(from_disk(Load()))
    monkeypatch.setattr(deferral, "has_room", lambda _, size: size <= 3 * WIDTH * WIDTH * 4)
    load_sharing(Load(), cached)
    with pytest.raises(CacheMissError, match="more GPU memory at once"):
        load_sharing(Load(), [])


def test_working_memory_is_not_shared_with_a_weight_of_zeros():
    zeros = torch.zeros(WIDTH, WIDTH)
    load = Load(also=lambda model: setattr(model[0], "workspace", torch.zeros(WIDTH, WIDTH)))
    assert load_sharing(load, [zeros]).model[0].workspace.data_ptr() != zeros.data_ptr()


@pytest.mark.parametrize("is_through_a_view", [False, True])
def test_a_write_to_a_weight_that_is_already_shared_is_a_miss(is_through_a_view, monkeypatch):
    expected, cached, quantize, earlier = from_disk(Load()), from_disk(Load()), Layer.quantize, []

    def quantize_and_edit_the_last(layer):
        quantize(layer)
        for each in earlier:
            each.add_(1)
        earlier.append(layer.offsets[:2] if is_through_a_view else layer.offsets)

    monkeypatch.setattr(Layer, "quantize", quantize_and_edit_the_last)
    with pytest.raises(CacheMissError, match="changes a weight after its layer"):
        load_sharing(Load(), tensors_of(cached))
    assert torch.equal(cached[0].offsets, expected[0].offsets)


def edit(seed, holder):
    """What loaders do, in any order. Gives all that it has read."""
    chance, generator, seen = random.Random(seed), torch.Generator().manual_seed(seed), []
    source = torch.randn(WIDTH, generator=generator)
    for _ in range(12):
        one, other, row = *chance.sample(list(holder), 2), chance.randrange(WIDTH)
        chance.choice(
            [
                lambda at, _, row: at.data[row].copy_(source),
                lambda at, _, row: at.t().narrow(0, row, 1).copy_(source.double()),
                lambda at, _, row: at.data.__setitem__(slice(row), row),
                lambda at, _, row: at[row:].zero_(),
                lambda at, other, row: at[row].copy_(other[:, row]),
                lambda at, other, row: torch.add(source, row, out=at[row]),
                lambda at, _, row: seen.append(at.t().reshape(-1)),
                lambda *_: source.normal_(generator=generator),
                lambda *_: setattr(source, "data", source + 1),
            ]
        )(one, other, row)
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_that_are_put_off_give_what_they_would_have_at_once(mode):
    def made():
        starts = [torch.zeros(WIDTH, WIDTH), torch.ones(WIDTH, WIDTH), torch.empty(WIDTH, WIDTH).fill_(-2.5)]
        return torch.nn.ParameterList(torch.nn.Parameter(each, requires_grad=False) for each in starts)

    for seed in range(100):
        with mode():
            plain = made()
            expected = [*edit(seed, plain), *plain]
            with deferral.Deferral(torch.device("cpu")) as deferring:
                with deferring.taking_parameters():
                    holder = made()
                assert deferring.held_bytes == 0
                found = [*edit(seed, holder), *holder]
                deferring.fill_all()
        assert all(itertools.starmap(torch.equal, zip(found, expected, strict=True))), seed
