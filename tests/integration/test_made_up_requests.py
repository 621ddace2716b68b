"""Made-up folders, hub caches, edits and arguments: every hit is what a plain load gives."""

import random
import shutil
from collections import Counter

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM

import weightcache
from tests.support.hub import add_snapshot
from tests.support.models import edit_json, save_small_llama
from tests.support.plain import assert_as_from_disk

NAME, COMMIT = "team/model", "a" * 40
SEEDS = range(300)


def write_weights(dice, folder, tensors, variant):
    def named(file):
        return f".{variant}.".join(file.rsplit(".", 1)) if variant else file

    layout = dice.choice(["single", "single", "sharded", "sharded", "patched", "pickled"])
    if layout == "single":
        save_file(tensors, folder / named("model.safetensors"))
    elif layout == "pickled":
        torch.save(tensors, folder / named("pytorch_model.bin"))
    else:
        listed = {key: named(f"part-{dice.randrange(3)}.safetensors") for key in tensors}
        for file in set(listed.values()):
            save_file({key: tensors[key] for key in tensors if listed[key] == file}, folder / file)
        if layout == "patched":  # before the shards or after them
            listed["extra"] = named(dice.choice(["fix", "update"]) + ".safetensors")
            save_file({"model.norm.weight": tensors["model.norm.weight"] + 1}, folder / listed["extra"])
        (index := folder / named("model.safetensors.index.json")).write_text("{}")
        edit_json(index, metadata={}, weight_map=listed)


def make_up_model(dice, folder, cached, other):
    shutil.copytree(cached, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for variant in [None, *dice.sample([None, "fp16", "fp16"], dice.randrange(3))]:
        write_weights(
            dice, folder, load_file(dice.choice([cached] * 3 + [other]) / "model.safetensors"), variant
        )
    edits = [
        lambda: edit_json(folder / "generation_config.json", eos_token_id=[2, dice.randrange(99)]),
        lambda: edit_json(folder / "config.json", transformers_version="5.0.0"),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.5),
        lambda: (folder / "generation_config.json").unlink(),
        *[lambda: None] * 4,
    ]
    dice.choice(edits)()


def make_up_request(dice, scratch, cached, other):
    options = {}
    if dice.random() < 0.4:
        name, folder = scratch / "model", scratch / "model"
    else:
        name, ref = dice.choice([NAME, NAME, "other/model"]), dice.choice(["main", "main", "v2"])
        commit = dice.choice([COMMIT, "b" * 40])
        folder = add_snapshot(scratch, name, ref, commit)
        options = {"cache_dir": scratch, "revision": dice.choice([ref, commit, *[None] * (ref == "main")])}
    make_up_model(dice, folder, cached, other)
    if dice.random() < 0.3:
        make_up_model(dice, folder / "inner", cached, other)
        options["subfolder"] = dice.choice(["inner", "inner", ""])
    arguments = [
        *({"variant": "fp16"}, {"use_safetensors": False}, {"use_safetensors": True}),
        *({"dtype": "auto"}, {"dtype": torch.float32}, {"dtype": "bfloat16"}),
        *({"use_cache": False}, {"attn_implementation": "eager"}, {"output_hidden_states": True}),
        *({"num_labels": 2}, {"num_labels": 3}, {"rms_norm_eps": 1e-6}, {"rms_norm_eps": 0.5}),
    ]
    for each in dice.sample(arguments, dice.randrange(3)):
        options |= each
    return dice.choice([AutoModelForCausalLM, LlamaForCausalLM, AutoModel]), name, options


def test_every_hit_is_what_a_plain_load_gives(serve, tmp_path, offline_hub):
    cached = save_small_llama(add_snapshot(offline_hub, NAME, "main", COMMIT))
    edit_json(cached / "generation_config.json", eos_token_id=[2, 7])
    other, keeper = save_small_llama(tmp_path / "other", seed=1), serve(NAME).ready()
    results = Counter()
    for seed in SEEDS:
        shutil.rmtree(scratch := tmp_path / "scratch", ignore_errors=True)
        model_class, name, options = make_up_request(random.Random(seed), scratch, cached, other)
        print(seed, model_class.__name__, name, options)
        try:
            attached = weightcache.from_pretrained(model_class, name, socket_dir=keeper.folder, **options)
        except weightcache.CacheMissError:
            results["miss"] += 1
            continue
        try:
            plain = model_class.from_pretrained(name, **options)
        except OSError:  # files that are simply gone are still a hit
            assert name == NAME
            continue
        assert_as_from_disk(attached, plain)
        results["hit"] += 1
    assert min(results["hit"], results["miss"]) > len(SEEDS) // 5
