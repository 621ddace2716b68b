"""Holds an attached model against the one that transformers loads from disk."""

import torch

import weightcache
from weightcache.memory.slots import slots


def assert_as_from_disk(attached, plain, but=()):
    """`but` names the weights that neither has loaded."""
    assert type(attached) is type(plain)
    ours, theirs = ({slot.name: slot.tensor for slot in slots(each)} for each in (attached, plain))
    assert ours.keys() == theirs.keys()
    cache = weightcache.attachment_of(attached)
    for name, tensor in theirs.items():
        assert (name, ours[name].dtype, ours[name].shape) == (name, tensor.dtype, tensor.shape)
        assert name in but or torch.equal(ours[name], tensor), name
    assert {name for name, each in attached.state_dict().items() if not cache.holds(each)} == set(but)
    assert _ties(attached) == _ties(plain)
    assert _settings(attached.config) == _settings(plain.config)
    assert attached.config._attn_implementation == plain.config._attn_implementation
    if plain.can_generate():
        assert attached.generation_config.to_dict() == plain.generation_config.to_dict()


def _ties(model):
    return [name for name, _ in model.named_parameters()]  # which lists a tied one once


def _settings(config):
    def without_names(settings):
        kept = {key: value for key, value in settings.items() if key != "_name_or_path"}
        return {
            key: without_names(value) if isinstance(value, dict) else value for key, value in kept.items()
        }

    return without_names(config.to_dict())
