"""Warm-up functions whose memory follows from their size, for a real GPU or the stand-in."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

MIB = 1 << 20
CONSTANT_MIB = 20
USES = {"often": 9}


class Holder(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(shape, device="meta"))

    def forward(self):
        return self.weight[0, 0].item()


def take(request, mib):
    if stand_in := sys.modules.get("stand_in_gpu"):
        stand_in.take(mib * MIB)
    else:
        torch.empty(mib * MIB, dtype=torch.uint8, device=request.cache.runs_on)


def promoted(request):
    return sorted(name for name, cache in request.caches.items() if not cache.manifest.runs_on)


def calls_file():
    return Path(os.environ["STAND_IN_FAULTS"]).with_name("calls")


def linear(request):
    """A MiB for each unit of size, and twice that on rank 1."""
    if request.component != "model":
        return
    if request.rank == 0:
        with calls_file().open("a") as calls:
            print(json.dumps([request.size, promoted(request)]), file=calls)
    take(request, CONSTANT_MIB + request.size * (1 + request.rank))
    for name, cache in request.caches.items():
        holder = cache.assign(Holder(cache.tensors["weight"].shape))
        for _ in range(USES.get(name, 1)):
            holder()


def fails_once_promoted(request):
    linear(request)
    if promoted(request) and request.rank == request.ranks - 1:
        take(request, 1 << 20)


def never_recovers(request):
    linear(request)
    if any(json.loads(line)[1] for line in calls_file().read_text().splitlines()):
        raise RuntimeError("broken for good")


def fails_in_a_library(request):
    errors = {800: "CUDA error: out of memory", 400: "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"}
    with suppress(torch.OutOfMemoryError):
        return linear(request)
    raise RuntimeError(errors[request.size])


def raises(request):
    raise KeyError("no such layer")


def compiles(request):
    torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(1))


def compiles_the_model(request):
    torch.compile(request.cache.assign(Holder(request.cache.tensors["weight"].shape)), backend="eager")()


def build(request):
    return dict(request.tensors)
