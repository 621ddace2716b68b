"""Real kernels on cached weights, plain and quantized."""

import re
import time
from importlib.util import find_spec

import pytest
import torch

from tests.sglang.servers import SMALL, Server, bytes_per_token
from tests.support.models import edit_json
from tests.vllm.checkpoints import CASES
from weightcache.protocol.status import ConditionType, condition

pytestmark = pytest.mark.gpu

# SGLang logs every 40th step of decoding.
LONG = dict(max_new_tokens=100, ignore_eos=True)


@pytest.fixture
def cache_dir(cache):
    """Most of a first start goes to compiling kernels, which these tests share as a node's caches do."""
    return cache.mkdir("compiled")


@pytest.mark.parametrize(
    "case",
    ["bf16-dense", "bf16-experts", "fp8-online-experts", "fp8-block-experts", "awq-dense", "ct-fp8-dense"],
)
def test_an_attached_engine_answers_as_one_from_disk(site, tmp_path, case):
    if case == "awq-dense":  # SGLang would compile Marlin for over nine minutes
        site.env["NVCC_APPEND_FLAGS"] = "--Ofast-compile=max"
    arguments = [*CASES[case].make(tmp_path), *SMALL]
    keeper = site.keeper(tmp_path, arguments)
    expected = site.from_disk(tmp_path, arguments, Server.answer)
    keeper.ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert keeper.hits() == {"hit": 1}


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs flashinfer-python")
def test_after_flashinfer_has_tuned_an_engine_times_nothing(sites, tmp_path):
    """ModelOpt's FP8 products are all that SGLang has FlashInfer tune on an H100, short of its experts."""
    site = sites("a", SGLANG_CACHE_DIR=str(tmp_path / "caches"))
    CASES["fp8-tensor-dense"].make(model := tmp_path / "model")
    modelopt = dict(quant_method="modelopt", quant_algo="FP8", ignore=["lm_head"])
    edit_json(model / "config.json", quantization_config=modelopt)
    status = site.keeper(model, SMALL, "--autotune=required").ready().status()
    verdict = condition(status, ConditionType.AUTOTUNED)
    print(verdict.message)
    assert (verdict.status, verdict.reason) == (True, "Tuned")

    def tables():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("caches/flashinfer/**/*.json")}

    before, server = tables(), site.server(model, SMALL, ["launch"])
    server.answer()
    assert "FlashInfer autotune completed" in server.log
    assert tables() == before != {}


@pytest.mark.alone
@pytest.mark.timeout(1200)
def test_a_standby_with_cuda_graphs_takes_over_and_holds_no_second_kv_cache(site, tmp_path):
    arguments = [*CASES["bf16-experts"].make(tmp_path), *SMALL]
    site.keeper(tmp_path, arguments).ready()
    # On a whole GPU, so small a model would have a hundred million tokens of KV cache.
    _ballast = torch.empty(torch.cuda.mem_get_info()[0] - (28 << 30), dtype=torch.uint8, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    filling = [each for each in arguments if not each.startswith("--max-total-tokens")]
    server = site.server(tmp_path, [*filling, "--mem-fraction-static=0.8"], ["run", "--standby"])
    server.await_standby()
    expected, capacity = server.answer(), server.capacity()
    kv_bytes = capacity * bytes_per_token(tmp_path)
    assert kv_bytes > free / 2

    for count, victim in enumerate(["scheduler", "server"], 1):
        server.await_standby(count)
        beside_kv = free - torch.cuda.mem_get_info()[0] - kv_bytes
        print(f"Beside {kv_bytes / 2**30:.1f} GiB of KV cache, both servers hold {beside_kv / 2**30:.1f} GiB")
        assert 0 < beside_kv < kv_bytes / 2
        active, standby = server.schedulers()
        began = time.monotonic()
        (active if victim == "scheduler" else active.parent()).kill()
        server.first_token()
        print(f"A first token {time.monotonic() - began:.3f} s after a kill of the {victim}")
        assert (server.answer(), server.capacity(), server.schedulers()[0]) == (expected, capacity, standby)
        server.post("/generate", dict(input_ids=[100], sampling_params=LONG))
        assert re.search(rf"PID{standby.pid}\] Decode batch.*cuda graph: True", server.log)
