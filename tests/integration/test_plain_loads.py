"""A hit gives what transformers would load for the same request, now."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.hub import add_snapshot
from tests.support.models import edit_json, save_small_llama

NAME = "team/model"


@pytest.fixture
def snapshot(offline_hub):
    """Copies a model into an offline hub cache, as the commit that a ref names."""

    def add(model, commit, ref="main", name=NAME):
        return shutil.copytree(model, add_snapshot(offline_hub, name, ref, commit * 40))

    return add


def test_a_name_brings_its_own_settings_adapter_and_commit(serve, snapshot, tmp_path):
    model = save_small_llama(tmp_path / "model")
    edit_json(model / "generation_config.json", eos_token_id=[2, 7])
    snapshot(model, "a")
    keeper = serve(NAME).ready()

    def attach(name, **options):
        return weightcache.from_pretrained(AutoModelForCausalLM, name, socket_dir=keeper.folder, **options)

    def stops(name, **options):
        plain = AutoModelForCausalLM.from_pretrained(name, **options).generation_config
        assert attach(name, **options).generation_config.to_dict() == plain.to_dict()
        return plain.eos_token_id

    assert stops(NAME) == [2, 7]
    edit_json(snapshot(model, "b", "fixed") / "generation_config.json", eos_token_id=[2, 9])
    assert stops(NAME, revision="fixed") == [2, 9]
    (bare := shutil.copytree(model, tmp_path / "bare")).joinpath("generation_config.json").unlink()
    snapshot(bare, "c", name="other/bare")
    assert stops(bare) == stops("other/bare") == 2

    snapshot(bare, "d")
    assert stops(NAME) == 2
    assert stops(NAME, revision="a" * 40) == [2, 7]

    (snapshot(model, "f", name="other/lora") / "adapter_config.json").write_text("{}")
    with pytest.raises(weightcache.CacheMissError, match="adapter: wanted the one in other/lora"):
        attach("other/lora")
    assert attach(NAME, revision="fixed")

    # The keeper follows its name to another model, and then no longer has the first.
    snapshot(save_small_llama(tmp_path / "tuned", seed=1), "e")
    assert attach(NAME).lm_head.weight.equal(AutoModelForCausalLM.from_pretrained(NAME).lm_head.weight)
    with pytest.raises(weightcache.CacheMissError, match=r"wanted a{40}, cached main = e{40}; digest"):
        attach(NAME, revision="a" * 40)


def test_a_generation_config_that_cannot_be_read_is_passed_over(serve, tmp_path):
    model = save_small_llama(tmp_path / "model")
    (file := model / "generation_config.json").write_text("{bad")
    keeper, copy = serve(model).ready(), shutil.copytree(model, tmp_path / "copy")
    for content in (b"{bad", b"", b"\xff", '{"eos_token_id": 9}'.encode("utf-8-sig")):
        (copy / file.name).write_bytes(content)
        plain = AutoModelForCausalLM.from_pretrained(copy).generation_config
        for name in (None, model, copy):
            attached = weightcache.from_pretrained(AutoModelForCausalLM, name, socket_dir=keeper.folder)
            assert attached.generation_config.to_dict() == plain.to_dict()
