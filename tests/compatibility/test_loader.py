"""Today's loader, given the bytes that each release's keeper sent."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import weightcache
from tests.compatibility import wire
from tests.support.models import same_tensors


def test_it_attaches_and_knows_the_checkpoint_by_its_bytes(release, socket_dir, tmp_path):
    file = shutil.copy(release.path / "inputs/layers.safetensors", tmp_path)
    wanted = weightcache.Wanted(model=file, engine="safetensors", tensor_parallel_size=1)
    with wire.replaying(
        socket_dir, release.bytes("wire/layers.grant.frame"), release.bytes("wire/layers.segment")
    ):
        cache = weightcache.attach(socket_dir, wanted=wanted)
        tensors = load_file(file)
        assert same_tensors(cache.tensors, tensors)
        assert [name for name, each in cache.tensors.items() if not cache.holds(each)] == ["steps"]

        save_file(tensors | {"0.bias": tensors["0.bias"] + 1}, tmp_path / "tuned.safetensors")
        with pytest.raises(weightcache.CacheMissError, match="digest: wanted"):
            weightcache.attach(
                socket_dir, wanted=weightcache.Wanted(model=str(tmp_path / "tuned.safetensors"))
            )


def test_it_builds_the_same_transformers_model(release, socket_dir):
    folder, prompt = release.path / "inputs/llama", torch.arange(8)[None]
    # Weights that another transformers loaded are a miss, whichever release of ours holds them.
    frame = wire.decoded(release.bytes("wire/llama.grant.frame"))
    frame.grant.published.manifest.fingerprint.traits["engine_version"] = json.dumps(transformers.__version__)
    with wire.replaying(socket_dir, wire.framed(frame), release.bytes("wire/llama.segment")):
        model = weightcache.from_pretrained(AutoModelForCausalLM, folder, socket_dir=socket_dir)
    assert all(map(weightcache.attachment_of(model).holds, model.parameters()))
    assert torch.equal(model(prompt).logits, AutoModelForCausalLM.from_pretrained(folder)(prompt).logits)
