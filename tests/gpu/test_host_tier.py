"""The host tier's copies, streams and pinning. Each test measures only its own process."""

import gc
import mmap
from contextlib import suppress

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.host_tier import is_on_host, mappings_of
from tests.support.models import PROMPT, greedy

pytestmark = pytest.mark.gpu
LAYERS = 16


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Layers of 32 MiB, and little beside them."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = dict(vocab_size=256, hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=LAYERS, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def load(serve, llama):
    keeper = serve(llama, "--tier", "host", "--autotune", "off", transport="vmm").ready()

    def load(**options):
        model = weightcache.from_pretrained(
            AutoModelForCausalLM, socket_dir=keeper.folder, device_map="cuda", **options
        )
        return model, weightcache.attachment_of(model)

    return load


def test_outputs_are_the_resident_ones_and_layers_need_little_memory(load, llama):
    resident = AutoModelForCausalLM.from_pretrained(llama).cuda().requires_grad_(False)
    logits, tokens = resident(PROMPT.cuda()).logits, greedy(resident)
    copied, _ = load(mode="copy")
    assert copied.lm_head.weight.is_cuda
    assert greedy(copied) == tokens
    del resident, copied
    for offload in ("whole", "layers"):
        model, cache = load(offload=offload)
        assert (cache.device.type, model.device) == ("cpu", logits.device)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert greedy(model.to("cuda")) == tokens, offload
        share = (torch.cuda.max_memory_allocated() - before) / cache.nbytes
        assert share > 0.99 if offload == "whole" else share < 4 / LAYERS, (offload, share)
        assert torch.equal(model(PROMPT).logits, logits), offload
        assert is_on_host(model, cache)

    # With the GPU far behind the host, a copy that did not wait would overwrite a layer in use.
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    assert torch.equal(model(PROMPT).logits, logits)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert torch.equal(model(PROMPT).logits, logits)


def test_the_shared_pages_are_pinned_where_they_are_until_the_unmap(load, socket_dir, caplog):
    from weightcache.memory.devices.gpu import driver

    def is_registered(address):
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return driver.cuPointerGetAttribute(kind, address)[0].name == "CUDA_SUCCESS"

    model, cache = load()
    model(PROMPT)
    address, plain = cache.segments[0].data_ptr(), weightcache.attach(socket_dir)
    assert not [each for each in caplog.messages if "cannot pin" in each]
    assert is_registered(address)
    assert is_registered(address + cache.nbytes - mmap.PAGESIZE)
    assert not is_registered(plain.segments[0].data_ptr())
    assert [(each["permissions"], each["Anonymous"]) for each in mappings_of(cache)] == [("r--s", "0")]
    del model, cache
    gc.collect()
    assert not is_registered(address)


def test_it_recovers_from_a_full_gpu(load):
    for offload in ("layers", "whole"):
        model, cache = load(offload=offload)
        expected, ballast = model(PROMPT).logits, []
        layer_bytes = sum(each.nbytes for each in model.model.layers[0].parameters())
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + 3 * layer_bytes
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        try:
            with suppress(torch.OutOfMemoryError):
                for _ in range(1000):
                    ballast.append(torch.empty(layer_bytes, dtype=torch.uint8, device="cuda"))
            ballast.pop()  # room for the first layer, and not for the one that is prefetched
            with pytest.raises(torch.OutOfMemoryError):
                model(PROMPT)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            ballast.clear()
        assert is_on_host(model, cache)
        assert torch.equal(model(PROMPT).logits, expected)
