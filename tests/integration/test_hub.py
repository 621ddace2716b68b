"""A hub model whose config says which of its files are the weights."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from tests.support.hub import stand_in_hub
from tests.support.processes import run_engine

ATTACH = """
    import json, weightcache
    cache = weightcache.attach(wanted=weightcache.Wanted(model="team/model@" + "a" * 40))
    print(json.dumps(cache.tensors["weight"].tolist()))
"""


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_named_weights_are_downloaded_and_known_by_their_checksums(serve, tmp_path, named):
    with stand_in_hub(tmp_path) as hub:
        save_file({"weight": torch.zeros(2)}, hub.folder / "model.safetensors")
        save_file({"weight": torch.ones(2)}, hub.folder / "tuned.safetensors")
        index = {"weight_map": {"weight": "tuned.safetensors"}}
        (hub.folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
        (hub.folder / "config.json").write_text(json.dumps({"transformers_weights": named}))
        with serve("team/model", "--engine=safetensors").ready():
            pass
        # By its path, so that the keeper does not know the name; the engine has no copy, and asks the hub.
        (snapshot,) = tmp_path.glob("hub/models--team--model/snapshots/*")
        keeper = serve(snapshot, "--engine=safetensors").ready()
        own = {"WEIGHTCACHE_SOCKET_DIR": str(keeper.folder), "HF_HUB_CACHE": str(tmp_path / "empty")}
        assert run_engine(ATTACH, env=os.environ | own) == [1.0, 1.0]
