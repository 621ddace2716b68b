from dataclasses import fields

import pytest

from weightcache import Traits, Wanted
from weightcache.checkpoint.identity import differences_from
from weightcache.protocol import messages as pb

ROPE = {"rope_theta": 10000.0, "rope_type": "default"}
CONFIG = {"hidden_size": 8, "rope_parameters": ROPE, "limit": float("nan"), "transformers_version": "5.0"}


@pytest.fixture(autouse=True)
def no_hub_cache(monkeypatch):
    monkeypatch.setattr("weightcache.checkpoint.hub.commit_of", lambda *_: None)


def found(cached, **asked):
    source = pb.Source(names=["org/model"], revisions=["main", "abc"])
    manifest = pb.Manifest(fingerprint=pb.Fingerprint(source=source, traits=cached.encode()))
    return differences_from(Wanted(**asked), pb.ManifestReply(manifest=manifest), print)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, []),
        ({"model": "org/model", "revision": "main", "dtype": "bfloat16"}, []),
        ({"model": "hf://org/model@abc"}, []),
        ({"model": "hf://org/model@def"}, ["revision: wanted def, cached main = abc"]),
        ({"model": "org/model-tuned"}, ["model: wanted org/model-tuned, cached org/model"]),
        (
            {"engine_version": "5.2", "dtype": "float32"},
            ["engine_version: wanted 5.2, cached 5.1", "dtype: wanted float32, cached bfloat16"],
        ),
        ({"kv_cache_dtype": "fp8"}, ["kv_cache_dtype: wanted fp8, cached none"]),
        ({"config": CONFIG | {"hidden_size": 8.0, "transformers_version": "5.9", "_name_or_path": "x"}}, []),
        (
            {"config": CONFIG | {"rope_parameters": ROPE | {"rope_theta": 5e5}, "window": None}},
            [
                "config.rope_parameters.rope_theta: wanted 500000.0, cached 10000.0",
                "config.window: wanted none, cached unset",
            ],
        ),
    ],
)
def test_each_difference_is_named_with_both_values(asked, expected):
    assert found(Traits(engine_version="5.1", dtype="bfloat16", config=CONFIG), **asked) == expected


def test_of_another_architecture_only_the_type_is_named():
    llama, gpt2 = CONFIG | {"model_type": "llama"}, {"model_type": "gpt2", "n_embd": 8}
    assert found(Traits(config=llama), config=gpt2) == ["config.model_type: wanted gpt2, cached llama"]
    assert found(Traits(config={"text": llama, "size": 1}), config={"text": gpt2, "size": 2}) == [
        "config.size: wanted 2, cached 1",
        "config.text.model_type: wanted gpt2, cached llama",
    ]


@pytest.mark.parametrize("field", fields(Traits), ids=lambda field: field.name)
def test_every_trait_is_compared(field):
    name = field.name
    first, second, shown = (0, 1, name) if "int" in field.type else ("0", "1", name)
    if "Mapping" in field.type:
        first, second, shown = {"key": "0"}, {"key": "1"}, f"{name}.key"
    assert found(Traits(**{name: first}), **{name: first}) == []
    assert found(Traits(**{name: second}), **{name: first}) == [f"{shown}: wanted 0, cached 1"]
