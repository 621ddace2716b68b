"""Warm-up functions, as users would write them. WARM_UP_FOLDER is where they meet their test."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

KEPT = []


def _folder():
    return Path(os.environ["WARM_UP_FOLDER"])


def _record(request, **facts):
    with (_folder() / "calls").open("a") as log:
        print(json.dumps({"shard": [request.component, request.rank], **facts}), file=log)


def record(request):
    _record(request, triton=os.environ["TRITON_CACHE_DIR"], max_tokens=request.max_tokens)


def wait(request):
    record(request)
    while not (_folder() / "go").exists():
        time.sleep(0.02)


def fail(request):
    raise ValueError("the output is not a number")


async def fail_later(request):
    fail(request)


def never_start(request):
    yield


def wait_for_a_child(request):
    with subprocess.Popen(["sleep", "120"]) as child:
        _record(request, pid=child.pid)


def write(request):
    next(iter(request.cache.tensors.values())).zero_()


def generate(request):
    from transformers import AutoModelForCausalLM

    from tests.support.models import greedy

    _record(request, tokens=greedy(request.model(AutoModelForCausalLM)))


def own_product(request):
    """Of a shape that no weight has."""
    import flashinfer

    weight = request.cache.tensors["0.weight"]
    flashinfer.mm_bf16(weight.new_ones(1, 24), weight.new_ones(40, 24).t(), backend="cublaslt")


def queue_on_two_streams(weight):
    """Returns while both are busy. Each gets a cuBLAS workspace of its own."""
    import torch

    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.nn.functional.linear(weight, weight, weight[:, 0].contiguous())  # loads the kernels
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1 << 30)
            results.append(torch.nn.functional.linear(weight, weight, weight[:, 0].contiguous()))
    assert not any(stream.query() for stream in streams)
    return results


def leave_work_pending(request):
    KEPT.extend(queue_on_two_streams(request.cache.tensors["0.weight"]))


def leave_a_process(request):
    code = "import time, torch; torch.ones(1, device='cuda'); print(); time.sleep(60)"
    child = subprocess.Popen(
        [sys.executable, "-uc", code],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    child.stdout.readline()
    _record(request, pid=child.pid)


def run_kernels_while_loading(request):
    """A custom engine, so with ipc these kernels run in the builder that stays."""
    import flashinfer
    import torch

    weight = request.tensors["0.weight"].to(request.device)
    flashinfer.mm_bf16(weight, weight.t(), backend="cublaslt")
    queue_on_two_streams(weight)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return dict(request.tensors)


def compile_and_multiply(request):
    own_product(request)
    compiled_norm(request.cache.tensors["0.weight"])


def compiled_norm(weight):
    import torch

    return torch.compile(lambda x: (x.float() ** 2).sum(-1).sqrt())(weight)
