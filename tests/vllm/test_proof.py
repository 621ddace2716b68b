"""Whatever a model's loading does, an engine answers as it would from disk, or the cache is not offered."""

import json
import shutil

import pytest
import torch

from tests.vllm.checkpoints import CASES, make_awkward, write_json, write_tensors
from tests.vllm.servers import EAGER


def test_an_embedding_model_has_the_dense_layer_of_its_own_folder(site, tmp_path):
    CASES["bf16-native-dense"].make(cached := tmp_path / "cached")
    width = json.loads((cached / "config.json").read_text())["hidden_size"]
    parts = dict(Transformer="", Pooling="1_Pooling", Dense="2_Dense")
    modules = [dict(type=f"sentence_transformers.models.{kind}", path=path) for kind, path in parts.items()]
    write_json(cached / "modules.json", modules)
    write_json(cached / "1_Pooling/config.json", dict(pooling_mode_lasttoken=True))
    write_json(cached / "2_Dense/config.json", dict(in_features=width, out_features=64, bias=False))
    own = shutil.copytree(cached, tmp_path / "own")
    for folder, sign in ((cached, 1), (own, -1)):
        write_tensors(folder / "2_Dense/model.safetensors", {"weight": sign * torch.eye(64, width)})

    def embed(server):
        return server.until(lambda: server.post("/v1/embeddings", dict(input=[*range(100, 120)])))["data"]

    keeper = site.keeper(cached, EAGER).ready()
    assert embed(site.server(own, EAGER, ["launch"])) == site.from_disk(own, EAGER, embed)
    assert keeper.hits() == {"hit": 1}


@pytest.mark.parametrize(
    ("name", "difference"),
    [
        ("InAClosure", "kept is code InAClosure.keep.<locals>.<lambda> when loaded and absent when attached"),
        ("InAGlobal", "the model answers prompt 1 with -"),
    ],
)
def test_state_that_cannot_be_cached_is_refused_with_the_first_difference(site, tmp_path, name, difference):
    last = site.keeper(tmp_path, [*make_awkward(tmp_path, name), *EAGER]).failure().splitlines()[-1]
    assert last.startswith("weightcache: ProofFailed: ")
    assert difference in last
