"""An engine's own daemon never serves other weights than the model's files hold."""

import shutil

from tests.support.hub import stand_in_hub
from tests.support.native import verdict, write_model
from tests.support.processes import (
    eventually,
)


def test_a_fine_tune_of_the_same_shape_is_never_served_the_old_weights(machine, tmp_path):
    keeper = machine.serve().ready()
    old = machine.launch()
    assert old.weights() == b"base"
    (before,) = (each for each in machine.folder.iterdir() if each.is_dir())

    code, said = machine.launch(model=write_model(tmp_path / "tuned", b"tune")).finished()
    assert (code, "has other weights" in said) == (1, True)

    write_model(machine.model, b"tune")
    assert machine.launch().weights() == b"tune"
    (after,) = (each for each in machine.folder.iterdir() if each.is_dir())
    assert after != before
    assert [each.digest[:12] for each in keeper.status().shards if not each.retired] == [after.name]
    assert old.weights() == b"base"


def test_a_copy_or_a_touch_costs_no_load(machine, tmp_path):
    machine.serve().ready()
    copy = shutil.copytree(machine.model, tmp_path / "copy")
    words = machine.launch(model=copy).answer()["words"]
    assert words[0].endswith(str(machine.model))  # SGLang compares paths
    assert {f"--served-model-name={copy}", f"--tokenizer-path={copy}"} < {*words}
    (copy / "config.json").write_text('{"torch_dtype": "bfloat16", "rope_theta": 1}')
    assert "another config" in machine.launch(model=copy).finished()[1]
    write_model(machine.model)
    assert machine.launch().weights() == b"base"
    assert len(machine.records("daemon")) == 1


def test_a_half_written_model_holds_new_engines_back_and_keeps_the_daemon(machine):
    keeper = machine.serve().ready()
    (machine.model / "model.safetensors").write_bytes(b"cut")
    engine = machine.launch()
    eventually(lambda: verdict(keeper, "Ready") == (False, "InvalidModel"))
    assert (len(machine.running("daemon")), machine.records("engine")) == (1, [])
    write_model(machine.model, b"next")
    assert engine.weights() == b"next"


def test_a_folder_that_goes_is_not_taken_for_a_hub_name(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team").mkdir()
    own = write_model(tmp_path / "team/model")
    with stand_in_hub(tmp_path) as offer:
        write_model(offer.folder, b"hubs")
        keeper = machine.serve(model="team/model").ready()
        (own / "model.safetensors").write_bytes(b"cut")
        machine.launch(model=own)
        eventually(lambda: verdict(keeper, "Ready") == (False, "InvalidModel"))
        shutil.rmtree(own)
        eventually(lambda: offer.sent or verdict(keeper, "Ready") == (False, "ModelNotFound"))
        assert offer.sent == 0


def test_every_file_that_an_engine_might_read_is_in_the_key(machine, tmp_path):
    def consolidate(weights):
        (write_model(tmp_path / "other", weights) / "model.safetensors").rename(
            machine.model / "consolidated.safetensors"
        )

    consolidate(b"base")
    keeper = machine.serve().ready()
    digests = []
    for change in (
        lambda: None,
        lambda: consolidate(b"tune"),
        (machine.model / "consolidated.safetensors").unlink,
    ):
        change()
        machine.launch().weights()
        digests += [each.digest for each in keeper.status().shards if not each.retired]
    assert len(set(digests)) == len(machine.records("daemon")) == 3
