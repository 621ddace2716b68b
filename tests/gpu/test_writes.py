"""What would write to weights that are shared on a GPU."""

import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.models import PROMPT
from tests.support.processes import python

pytestmark = pytest.mark.gpu


def test_a_write_changes_a_copy_or_is_refused(serve, small_llama):
    import peft

    sockets, prompt = serve(small_llama, transport="vmm").ready().folder, PROMPT.cuda()

    def both():
        yield weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=sockets)
        yield AutoModelForCausalLM.from_pretrained(small_llama).cuda()

    def merged(base, start):
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=start)
        return peft.get_peft_model(base, lora).merge_and_unload()(prompt)[0]

    for start in (False, "olora", "pissa"):
        torch.testing.assert_close(*(merged(each, start) for each in both()))

    model, plain = both()
    with pytest.raises(weightcache.SettingsError, match="frozen; attach with mode='copy'"):
        model.load_state_dict(plain.state_dict())
    model.model.norm.requires_grad_()
    model(prompt)[0].sum().backward()
    with pytest.raises(weightcache.SettingsError, match="a trained weight is shared"):
        torch.optim.SGD(model.model.norm.parameters(), 0.1).step()

    code = (
        "import sys, weightcache\nweightcache.attach(sys.argv[1]).tensors['lm_head.weight'][0].zero_().cpu()"
    )
    assert "CUDA error" in subprocess.run(python(code, sockets), capture_output=True, text=True).stderr
    torch.testing.assert_close(model(prompt)[0], plain(prompt)[0])
