"""An 8B-shaped model on a real GPU, with each engine in its own process."""

import os
import shutil

import pytest

from tests.support.gpu import MIB, used_bytes
from tests.support.models import save_llama_8b
from tests.support.processes import eventually, run_engine

pytestmark = pytest.mark.gpu

GENERATE = """
    prompt = torch.arange(100, 116, device="cuda")[None]
    tokens = model.generate(prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0, 16:].tolist()
    print(json.dumps({"tokens": tokens, **facts}))
"""
FROM_DISK = """
    import json, sys, torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto").cuda()
    facts = {}
"""
ATTACHED = """
    import json, sys, torch, weightcache
    from transformers import AutoModelForCausalLM
    model = weightcache.from_pretrained(AutoModelForCausalLM, sys.argv[1], socket_dir=sys.argv[2])
    cached = weightcache.attachment_of(model).tensors
    shared = sum(each.data_ptr() == cached[name].data_ptr() for name, each in model.named_parameters())
    facts = {"shared": shared, "own_bytes": torch.cuda.max_memory_reserved()}
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_llama_8b(tmp_path_factory.mktemp("llama-8b"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def disk_tokens(llama):
    tokens = run_engine(FROM_DISK + GENERATE, llama)["tokens"]
    assert len(tokens) == 32
    assert len(set(tokens)) > 1
    return tokens


@pytest.mark.parametrize("transport", ["vmm", "ipc"])
def test_successive_engines_match_a_disk_load_with_the_files_gone(
    serve, llama, disk_tokens, transport, tmp_path
):
    links = shutil.copytree(llama, tmp_path / "model", copy_function=os.link)
    keeper = serve(links, transport=transport).ready()
    shutil.rmtree(links)
    for _ in range(2):
        engine = run_engine(ATTACHED + GENERATE, links, keeper.folder)
        assert engine["tokens"] == disk_tokens
        assert engine["shared"] == 291
        assert engine["own_bytes"] <= 2 * MIB


@pytest.mark.alone
def test_vmm_is_the_default_and_takes_little_beyond_the_weights(serve, llama):
    before = used_bytes()
    keeper = serve(llama, "--engine", "safetensors", "--autotune", "off", transport="auto").ready()
    status = keeper.status()
    assert status.config.transport == "vmm"
    assert status.config.gpus[0].startswith("GPU-")
    assert 0 <= used_bytes() - before - status.shards[0].resident_bytes <= 16 * MIB
    assert keeper.stop().returncode == 0
    eventually(lambda: used_bytes() <= before)
