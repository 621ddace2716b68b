"""An attached model behaves like any other, or says why it cannot."""

import copy
import io
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_model
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.models import PROMPT, save_small_llama
from tests.support.processes import python

SPAWN = """
import sys, torch.multiprocessing, weightcache

def child(weights, row, results):
    results.put([weights.w.sum().item(), row.tolist(), weightcache.external_bytes()])

if __name__ == "__main__":
    cache = weightcache.attach(sys.argv[1])
    weights = torch.nn.ParameterDict({"w": cache.tensors["lm_head.weight"]})
    weights.share_memory()
    spawn = torch.multiprocessing.get_context("spawn")
    results = spawn.Queue()
    spawn.Process(target=child, args=(weights, weights.w.data[3, ::2], results)).start()
    assert results.get(timeout=200) == [weights.w.sum().item(), weights.w[3, ::2].tolist(), cache.nbytes]
    assert cache.holds(weights.w)
"""


@pytest.fixture
def sockets(llama_keeper):
    return llama_keeper.folder


@pytest.fixture
def model(sockets):
    return weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=sockets)


@pytest.fixture
def plain(small_llama):
    return AutoModelForCausalLM.from_pretrained(small_llama)


def private(model, cache):
    return {name for name, each in model.named_parameters() if not cache.holds(each)}


def test_load_state_dict_changes_this_engines_weights_alone(model, plain, sockets, tmp_path):
    other = AutoModelForCausalLM.from_pretrained(save_small_llama(tmp_path, seed=1))
    model.model.norm.load_state_dict(other.model.norm.state_dict())
    assert private(model, weightcache.attachment_of(model)) == {"model.norm.weight"}
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(PROMPT)[0], other(PROMPT)[0])
    later = weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=sockets)
    torch.testing.assert_close(later(PROMPT)[0], plain(PROMPT)[0])


def test_an_optimizer_trains_copies(model, plain):
    for each in (model, plain):
        each.model.norm.requires_grad_()
        each(PROMPT)[0].sum().backward()
        torch.optim.SGD(each.model.norm.parameters(), 0.1).step()
    torch.testing.assert_close(model(PROMPT)[0], plain(PROMPT)[0])
    assert private(model, weightcache.attachment_of(model)) == {"model.norm.weight"}


@pytest.mark.parametrize("start", ["olora", "pissa"])
def test_an_adapter_that_starts_from_its_layer_changes_a_copy(model, plain, start):
    import peft

    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=start)
    torch.testing.assert_close(*(peft.get_peft_model(each, lora)(PROMPT)[0] for each in (model, plain)))


def test_peft_merges_into_copies_of_the_adapted_layers(model, plain):
    import peft  # here, as a GPU machine collects this file and may lack it

    def merged(base):
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, lora).merge_and_unload()(PROMPT)[0]

    before = model(PROMPT)[0]
    torch.testing.assert_close(after := merged(model), merged(plain))
    assert not torch.allclose(after, before)
    adapted = {f"model.layers.{layer}.self_attn.v_proj.weight" for layer in range(2)}
    assert private(model, weightcache.attachment_of(model)) == adapted


def test_any_other_write_shows_its_line(sockets):
    code = "import sys, weightcache\nweightcache.attach(sys.argv[1]).tensors['lm_head.weight'][0].zero_()"
    done = subprocess.run(python(code, sockets), capture_output=True, text=True)
    assert (done.returncode, '"<string>", line 2' in done.stderr) == (-signal.SIGSEGV, True)


def test_saving_or_copying_a_tensor_takes_no_other_with_it(model, plain, tmp_path):
    def saved(tensor):
        torch.save(tensor, file := io.BytesIO())
        return len(file.getvalue())

    stored = weightcache.attachment_of(model).tensors["model.norm.weight"]
    assert saved(stored) == saved(stored.clone())
    assert copy.deepcopy(model.model.norm).weight.untyped_storage().nbytes() == stored.nbytes
    torch.save(model.model.norm, file := io.BytesIO())
    assert b"weightcache" not in file.getvalue()
    save_model(model, tmp_path / "saved")
    written, expected = load_file(tmp_path / "saved"), plain.state_dict()
    assert len(written) == len(expected) - 1  # one of the two that are tied
    assert all(torch.equal(each, expected[name]) for name, each in written.items())


def test_a_spawned_child_maps_the_same_weights(sockets, tmp_path):
    (tmp_path / "parent.py").write_text(SPAWN)
    done = subprocess.run([sys.executable, tmp_path / "parent.py", sockets], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
