"""Refusals and misses that name their cause."""

import pytest

from tests.support.models import save_constant
from weightcache.checkpoint.files import read_json, select
from weightcache.errors import InvalidModelError
from weightcache.protocol.fingerprint import compare


@pytest.mark.parametrize("pickle", ["pytorch_model.bin", "pytorch_model-00001-of-00001.bin"])
def test_a_stray_file_never_stands_in_for_the_pickle_that_transformers_would_load(tmp_path, pickle):
    (tmp_path / pickle).touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "pytorch_model.bin.index.json").write_text(f'{{"weight_map": {{"weight": "{pickle}"}}}}')
    save_constant(tmp_path / "model.ema.safetensors", 1)
    assert list(select(tmp_path).weights) == [pickle]
    assert list(select(tmp_path, variant="ema").weights) == ["model.ema.safetensors"]
    assert list(select(tmp_path, every_file=True).weights) == ["model.ema.safetensors"]
    save_constant(tmp_path / "model.safetensors", 1)
    assert list(select(tmp_path).weights) == ["model.safetensors"]


@pytest.mark.parametrize("depth", [101, 1000, 100_000])
def test_json_may_be_nested_a_hundred_deep(tmp_path, depth):
    def nested(levels):
        (path := tmp_path / "config.json").write_text(f'{{"a": {"[" * (levels - 1)}1{"]" * (levels - 1)}}}')
        return path

    assert "a" in read_json(nested(100))
    with pytest.raises(InvalidModelError, match="nested over the limit of 100 levels"):
        read_json(nested(depth))


@pytest.mark.parametrize(
    ("wanted", "cached", "shown"),
    [
        ("2", 2, 'wanted "2", cached 2'),
        ("none", None, 'wanted "none", cached none'),
        ("silu ", "silu", 'wanted "silu ", cached "silu"'),
        ("x" * 500 + "a", "x" * 500 + "b", f"wanted ...{'x' * 100}a, cached ...{'x' * 100}b"),
    ],
)
def test_a_miss_shows_how_its_two_sides_differ(wanted, cached, shown):
    assert list(compare("key", wanted, cached)) == [f"key: {shown}"]
