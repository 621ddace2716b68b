"""Checkpoints as people have them."""

import hashlib
import json
import os
import pickle
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.engines import EngineError
from tests.support.models import SMOLLM, edit_json, greedy, save_small_llama
from tests.support.processes import assert_one_line_failure

OWN_CODE = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def unalign(file):
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), indent=1).encode()
    header += b" " * ((1 - len(header)) % 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


def as_hub_cache(folder, repository):
    snapshot = repository / "snapshots" / ("c" * 40)
    for each in (snapshot, repository / "blobs", repository / "refs"):
        each.mkdir(parents=True)
    (repository / "refs/main").write_text(snapshot.name)
    for file in folder.iterdir():
        data = file.read_bytes()
        hasher = (
            hashlib.sha256(data) if file.suffix != ".json" else hashlib.sha1(b"blob %d\0" % len(data) + data)
        )
        (repository / "blobs" / hasher.hexdigest()).write_bytes(data)
        (snapshot / file.name).symlink_to(f"../../blobs/{hasher.hexdigest()}")
    return snapshot


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_an_untidy_checkpoint_loads_as_a_clean_one(serve, small_llama, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("transformers.utils.import_utils.is_peft_available", lambda: False)
    folder = tmp_path / "saved"
    if kind == "single":  # beside the shards of an older model, in a hub cache
        save_small_llama(folder, seed=5, max_shard_size="100KB")
        shutil.copytree(small_llama, folder, dirs_exist_ok=True)
    else:
        save_small_llama(folder, max_shard_size="100KB")
        edit_json(folder / "model.safetensors.index.json", "utf-16")
    for file in folder.glob("*.safetensors"):
        unalign(file)
    edit_json(folder / "config.json", "utf-8-sig")
    edit_json(folder / "generation_config.json", "utf-16")
    save_file({"lm_head.weight": torch.ones(1)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "other"}')
    (folder / "._model.safetensors").write_text("from a Mac")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "unpickled")))
    odd = tmp_path / os.fsdecode(b"-a [b]* c@d=\xff #%20.v1")
    if kind == "single":
        as_hub_cache(folder, odd)
    else:
        folder.rename(odd)

    keeper = serve(odd).ready()
    for name in (odd, small_llama):
        model = weightcache.from_pretrained(AutoModelForCausalLM, name, socket_dir=keeper.folder)
        assert greedy(model) == greedy(AutoModelForCausalLM.from_pretrained(small_llama))
    assert keeper.command("status").returncode == 0
    assert not (tmp_path / "unpickled").exists()


def test_a_blob_that_fails_the_hubs_checksum_is_refused(serve, small_llama, tmp_path):
    name = "model.safetensors"
    snapshot = as_hub_cache(small_llama, tmp_path / "models--team--llama")
    keeper = serve(snapshot, "--engine", "safetensors").ready()
    with (snapshot / name).open("r+b") as blob:
        blob.seek(-1, os.SEEK_END)
        blob.write(b" ")
    assert_one_line_failure(keeper.command("verify"), "InvalidModel", f"{snapshot / name} has the checksum")
    keeper.stop()
    assert_one_line_failure(
        serve(snapshot, "--engine", "safetensors").finished(), "InvalidModel", "the hub gave"
    )


def test_a_pickle_that_would_run_code_is_refused(serve, small_llama, tmp_path):
    shutil.copy(small_llama / "config.json", tmp_path)
    torch.save({"lm_head.weight": Trap(tmp_path / "unpickled")}, tmp_path / "pytorch_model.bin")
    assert_one_line_failure(serve(tmp_path).finished(), "InvalidModel", "Weights only load failed")
    assert not (tmp_path / "unpickled").exists()


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    folder = tmp_path_factory.mktemp("download")
    snapshot_download(SMOLLM, local_dir=folder, allow_patterns=["config.json", "model.safetensors"])
    yield folder
    shutil.rmtree(folder)


@pytest.mark.xdist_group("one download")
class TestARealDownload:
    def test_is_a_hit_for_its_hub_name_with_no_weights_at_the_engine(self, serve, engine, download, tmp_path):
        bare = engine(env={"HF_HOME": str(tmp_path)})
        serve(download, "--engine", "safetensors").ready()
        assert (
            bare.run(f"len(weightcache.attach(wanted=weightcache.Wanted(model='{SMOLLM}')).tensors)") == 272
        )
        assert not list(tmp_path.rglob("*.safetensors"))
        with pytest.raises(
            EngineError, match=r"config.model_type: wanted gpt2, cached llama.*checksums: wanted"
        ):
            bare.run("weightcache.attach(wanted=weightcache.Wanted(model='gpt2'))")

    def test_is_refused_with_one_bit_rotted_and_served_once_edited(self, serve, download, tmp_path):
        file = shutil.copytree(download, tmp_path / "copy") / "model.safetensors"
        with file.open("r+b") as weights:
            weights.seek(-1, os.SEEK_END)
            weights.write(b"\x01")
        shutil.copystat(download / file.name, file)
        assert_one_line_failure(
            serve(file.parent, "--engine", "safetensors").finished(), "InvalidModel", "checksum"
        )
        file.touch()
        assert serve(file.parent, "--engine", "safetensors").ready().status().ready


def test_a_models_own_code_runs_only_where_it_is_asked_for(serve, small_llama, tmp_path, engine):
    folder, ran = shutil.copytree(small_llama, tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    user = engine("from tests.support.models import greedy, transformers", env=env)
    refused = serve(folder, "--engine", "transformers", env=env).finished()
    assert_one_line_failure(refused, "InvalidModel", "pass --trust-remote-code")
    assert not ran.exists()

    serve(folder, "--trust-remote-code", env=env).ready()
    ran.unlink()
    load = "weightcache.from_pretrained(transformers.AutoModelForCausalLM, '{}', trust_remote_code={})".format
    with pytest.raises(EngineError, match="pass trust_remote_code=True"):
        user.run(load(folder, False))
    assert not ran.exists()
    expected = ["OwnModel", greedy(AutoModelForCausalLM.from_pretrained(small_llama))]
    assert user.run(f"model = {load(folder, True)}; [type(model).__name__, greedy(model)]") == expected

    edited = shutil.copytree(folder, tmp_path / "edited")
    (edited / "own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "other")))
    with pytest.raises(EngineError, match="code_digest: wanted"):
        user.run(load(edited, True))
