"""Real kernels on cached weights: every format, both transports, FlashInfer's autotuner and a full GPU."""

import os
import shutil
from importlib.util import find_spec

import pytest
import torch
import transformers

from tests.vllm.checkpoints import CASES, image_request, write_tokenizer
from tests.vllm.servers import EAGER, SMALL
from weightcache.protocol.status import ConditionType, condition

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiled(cache):
    """Most of a first start goes to compiling kernels, which these tests share as a node's caches do."""
    return cache.mkdir("compiled")


@pytest.fixture
def site(sites, compiled):
    return sites("a", compiled)


def ask(case, server, model):
    if case == "multimodal":
        request = image_request(str(model), logprobs=True, ignore_eos=True)
        (choice,) = server.until(lambda: server.post("/v1/chat/completions", request))["choices"]
        return choice["logprobs"]
    if case == "lora":
        adapted = server.answer(model="adapter")
        assert adapted != server.answer()
        return adapted
    return server.answer()


@pytest.mark.parametrize(("case", "transport"), [*((case, "vmm") for case in CASES), ("awq-dense", "ipc")])
def test_an_attached_engine_answers_as_one_from_disk(site, tmp_path, case, transport):
    own = CASES[case].make(tmp_path)
    # The cache holds only the base of an adapter.
    keeper = site.keeper(
        tmp_path, [*EAGER, *([] if case == "lora" else own)], f"--transport={transport}"
    ).ready()
    expected = site.from_disk(tmp_path, [*EAGER, *own], lambda server: ask(case, server, tmp_path))
    server = site.server(tmp_path, [*EAGER, *own], ["launch"])
    assert ask(case, server, tmp_path) == expected
    assert keeper.hits() == {"hit": 1}
    assert server.log.count("Attached to") == 1 + (case in ("eagle", "mtp", "draft-model"))


def test_a_draft_can_be_a_component_of_its_own(site, tmp_path):
    own = CASES["draft-model"].make(tmp_path)
    draft = [f"--component=draft={tmp_path}/draft", "--engine=draft=vllm"]
    keeper = site.keeper(tmp_path, EAGER, *draft, *(f"--engine-arg=draft={each}" for each in EAGER)).ready()
    expected = site.from_disk(tmp_path, [*EAGER, *own])
    assert site.server(tmp_path, [*EAGER, *own], ["launch"]).answer() == expected
    assert keeper.hits() == {"hit": 2}


def test_the_first_engine_compiles_no_kernel_even_under_another_name(sites, tmp_path, cache_dir):
    CASES["bf16-dense"].make(model := tmp_path / "model")
    (site := sites("a")).keeper(model, SMALL).ready()
    built = {*cache_dir.rglob("*.cubin")}
    site.server(shutil.copytree(model, tmp_path / "copy"), SMALL, ["launch"]).answer()
    assert {*cache_dir.rglob("*.cubin")} == built != set()


def state_space(folder):
    """The one operation that vLLM itself has FlashInfer tune on an H100, short of its experts."""
    sizes = dict(
        vocab_size=2048, hidden_size=512, intermediate_size=1024, num_attention_heads=4, head_dim=128
    )
    mamba = dict(mamba_num_heads=16, mamba_head_dim=64, n_groups=2, ssm_state_size=128)
    config = transformers.NemotronHConfig(
        **sizes, **mamba, num_key_value_heads=2, hybrid_override_pattern="M*M-"
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return ["--mamba-backend=flashinfer", "--use-replayssm", "--no-enable-prefix-caching"]


def fp8_products(folder):
    return [
        *CASES["fp8-tensor-dense"].make(folder),
        "--worker-extension-cls=tests.vllm.fp8_on_hopper.Extension",
    ]


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs flashinfer-python")
@pytest.mark.parametrize("make", [state_space, fp8_products])
def test_after_flashinfer_has_tuned_an_engine_times_nothing(sites, tmp_path, cache_dir, make):
    site, arguments = sites("a"), [*make(tmp_path), *EAGER]
    status = site.keeper(tmp_path, arguments, "--autotune=required").ready().status()
    verdict = condition(status, ConditionType.AUTOTUNED)
    print(verdict.message)
    assert (verdict.status, verdict.reason) == (True, "Tuned")
    assert status.shards[0].tuning.profiled > 0

    def tables():
        return {
            path: path.stat().st_mtime_ns for path in cache_dir.glob("compiled/*/vllm/autotune/**/*.json")
        }

    before, server = tables(), site.server(tmp_path, arguments, ["launch"])
    server.answer()
    assert "Autotuning process starts" in server.log
    assert tables() == before != {}


@pytest.mark.alone
def test_a_full_gpu_is_named_with_its_holder(sites, compiled, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    served, refused = sites("a", compiled), sites("b", compiled)
    served.keeper(tmp_path, EAGER).ready()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device="cuda")
    try:
        keeper, server = refused.keeper(tmp_path, EAGER), served.server(tmp_path, EAGER, ["launch"])
        keepers, engines = (each.failure().splitlines()[-1] for each in (keeper, server))
    finally:
        del ballast
        torch.cuda.empty_cache()
    print(keepers, engines, sep="\n")
    assert keepers.startswith("weightcache: OutOfMemory: the GPU has no room: GPU-")
    assert engines.startswith("weightcache: without the engine, GPU-")
    assert all("is full" in each and f"by process {os.getpid()} (" in each for each in (keepers, engines))
