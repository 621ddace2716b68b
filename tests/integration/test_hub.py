"""A hub model whose config or index says which of its files are the weights."""

import json
import os
import shutil
import tempfile

import pytest
import torch
from safetensors.torch import save_file

from tests.support.engines import EngineError
from tests.support.hub import stand_in_hub
from tests.support.models import edit_json
from tests.support.processes import assert_one_line_failure, run_engine

ATTACH = """
    import json, weightcache
    cache = weightcache.attach(wanted=weightcache.Wanted(model="team/model@" + "a" * 40))
    print(json.dumps({name: tensor.tolist() for name, tensor in cache.tensors.items()}))
"""


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path) as offer:
        (offer.folder / "more").mkdir()
        yield offer


def write_json(path, **fields):
    path.write_text(json.dumps(fields))


def download_and_attach(serve, tmp_path):
    """The tensors that an engine gets, and the weight files that were downloaded."""
    with serve("team/model", "--engine=safetensors").ready():
        pass
    # By its path, so that the keeper does not know the name; the engine has no copy, and asks the hub.
    (snapshot,) = tmp_path.glob("hub/models--team--model/snapshots/*")
    keeper = serve(snapshot, "--engine=safetensors").ready()
    own = {"WEIGHTCACHE_SOCKET_DIR": str(keeper.folder), "HF_HUB_CACHE": str(tmp_path / "empty")}
    files = {str(each.relative_to(snapshot)) for each in snapshot.rglob("*.safetensors")}
    return run_engine(ATTACH, env=os.environ | own), files


@pytest.mark.parametrize("suffix", ["", ".index.json"])
@pytest.mark.parametrize("file", ["tuned.safetensors", "more/tuned.safetensors"])
def test_the_named_weights_are_downloaded_and_known_by_their_checksums(serve, hub, tmp_path, file, suffix):
    save_file({"weight": torch.zeros(2)}, hub.folder / "model.safetensors")
    save_file({"weight": torch.zeros(2)}, hub.folder / "stray.safetensors")
    save_file({"weight": torch.ones(2)}, hub.folder / file)
    write_json(hub.folder / f"{file}.index.json", weight_map={"weight": file})
    write_json(hub.folder / "config.json", transformers_weights=file + suffix)
    tensors, files = download_and_attach(serve, tmp_path)
    assert tensors == {"weight": [1.0, 1.0]}
    assert "stray.safetensors" not in files


def write_index(hub, head):
    """As in a model whose extra head has a file of its own, beside the numbered ones."""
    save_file({"body": torch.ones(1)}, hub.folder / "model-00001-of-00001.safetensors")
    listed = {"body": "model-00001-of-00001.safetensors", "head": head}
    write_json(hub.folder / "model.safetensors.index.json", weight_map=listed)
    write_json(hub.folder / "config.json")
    return set(listed.values())


@pytest.mark.parametrize("head", ["mtp.safetensors", "more/head[1].safetensors"])
def test_every_file_that_the_index_lists_is_downloaded_and_no_other(serve, hub, tmp_path, head):
    listed = write_index(hub, head)
    save_file({"head": torch.zeros(1)}, hub.folder / head)
    save_file({"body": torch.zeros(1)}, hub.folder / "consolidated.safetensors")
    assert download_and_attach(serve, tmp_path) == ({"body": [1.0], "head": [0.0]}, listed)


def test_a_variant_in_a_subfolder_is_all_that_is_downloaded(serve, hub, tmp_path):
    write_json(hub.folder / "more/config.json")
    for value, file in enumerate(["model.fp16", "more/model", "more/model.fp16"]):
        save_file({"weight": torch.tensor([value])}, hub.folder / f"{file}.safetensors")
    keeper = serve("team/model", "--engine=safetensors", "--subfolder=more/", "--variant=fp16").ready()
    assert run_engine(ATTACH, env=os.environ | {"WEIGHTCACHE_SOCKET_DIR": str(keeper.folder)}) == {
        "weight": [2]
    }
    assert [each.name for each in tmp_path.glob("hub/*/snapshots/**/*.safetensors")] == [
        "model.fp16.safetensors"
    ]


def test_a_name_means_what_the_hub_has_now_even_to_an_engine_with_no_files(serve, engine, hub, tmp_path):
    write_json(hub.folder / "config.json", size=1)
    save_file({"weight": torch.ones(1)}, hub.folder / "model.safetensors")
    keeper = serve("team/model", "--engine=safetensors").ready()
    bare = engine(env={"HF_HUB_CACHE": str(tmp_path / "empty")})
    attach = "weightcache.attach(wanted=weightcache.Wanted(model='team/model')).tensors['weight'].item()"

    (config,) = tmp_path.glob("hub/*/snapshots/*/config.json")
    write_json(config, size=2)
    with pytest.raises(EngineError, match=r"an edited one; config.size: wanted 1, cached 2"):
        bare.run(attach)
    write_json(config, size=1)
    hub.commit = "b" * 40  # as for a new README
    assert bare.run(attach) == 1
    hub.commit = "c" * 40
    save_file({"weight": torch.zeros(1)}, hub.folder / "model.safetensors")
    assert bare.run(attach) == 0
    assert [each.count for each in keeper.status().tallies if each.result == "miss"] == [1]
    assert keeper.status().config.revision == "c" * 40


def test_a_keeper_that_cannot_follow_a_name_looks_once_and_keeps_its_weights(serve, engine, hub, tmp_path):
    write_json(hub.folder / "config.json")
    save_file({"weight": torch.ones(1)}, hub.folder / "model.safetensors")
    serve("team/model", "--engine=safetensors").ready().stop()
    keeper = serve("team/model", "--engine=safetensors", env={"HF_HUB_OFFLINE": "1"}).ready()
    bare = engine(env={"HF_HUB_CACHE": str(tmp_path / "empty")})
    attach = "weightcache.attach(wanted=weightcache.Wanted(model='team/model{}')).tensors['weight'].item()"
    hub.commit, times = "b" * 40, []
    save_file({"weight": torch.zeros(1)}, hub.folder / "model.safetensors")
    for _ in range(2):
        with pytest.raises(EngineError, match=r"commit: wanted b{40}, cached a{40}"):
            bare.run(attach.format(""))
        times.append(keeper.status().stage_times[:])
    assert times[0] == times[1]
    assert bare.run(attach.format("@" + "a" * 40)) == 1


def test_files_that_the_engine_has_not_fetched_yet_still_count(serve, engine, hub, small_llama, tmp_path):
    shutil.copytree(small_llama, hub.folder, dirs_exist_ok=True)
    edit_json(hub.folder / "generation_config.json", eos_token_id=[7, 9])
    torch.save({}, hub.folder / "pytorch_model.bin")
    (hub.folder / "own.py").write_text("")
    keeper = serve("team/model", "--trust-remote-code").ready()
    user = engine("import huggingface_hub, transformers")

    def stops(*fetched):
        own = f"cache_dir='{tempfile.mkdtemp(dir=tmp_path)}'"
        user.run(f"huggingface_hub.snapshot_download('team/model', allow_patterns={fetched}, {own})")
        attach = f"weightcache.from_pretrained(transformers.AutoModelForCausalLM, 'team/model', {own})"
        return user.run(f"{attach}.generation_config.eos_token_id")

    partly = [("config.json", "model.safetensors"), ("config.json", "pytorch_model.bin")]
    assert [stops(*each) for each in partly] == [[7, 9]] * 2
    hub.commit = "b" * 40
    edit_json(hub.folder / "generation_config.json", eos_token_id=[5])
    assert [stops(*each) for each in partly] == [[5]] * 2
    assert keeper.status().config.revision == "a" * 40
    (hub.folder / "own.py").write_text("# changed")
    stops("config.json")
    assert keeper.status().config.revision == "b" * 40


def test_a_listed_file_that_the_hub_lacks_is_named(serve, hub):
    write_index(hub, "mtp.safetensors")
    done = serve("team/model", "--engine=safetensors").finished()
    assert_one_line_failure(done, "InvalidModel", "mtp.safetensors")
