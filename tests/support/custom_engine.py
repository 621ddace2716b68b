"""A custom engine, as a user would write one, with every kind of tensor that a module can hold."""

import os
import time

import torch

import weightcache


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.table = torch.arange(3)

    def load(self, tensors, rank=0):
        self.first.weight.data = tensors["weight"].mul_(rank + 2).to(self.scale.device)  # in the mapped file
        self.turned = self.first.weight.detach().T[1:]
        return self

    def forward(self, x):
        self.calls += 1
        self.scale *= 2
        return self.second(self.first(x)) @ self.turned.T * self.scale + self.table


def build(request):
    module = Scaled().to(request.device).load(request.tensors, request.rank)
    traits = weightcache.Traits(kv_cache_dtype="fp8", kernel_backends={"moe": "cutlass"}, engine_version="7")
    return weightcache.publish(module, writable=["scale"], traits=traits, engine_data={"note": "hello"})


def fail_on_rank_one(request):
    marker = request.path / "rank 0"
    if request.rank == 0:
        marker.with_suffix(".new").write_text(str(os.getpid()))
        marker.with_suffix(".new").rename(marker)
        time.sleep(600)
    while not marker.exists():
        time.sleep(0.05)
    raise weightcache.InvalidModelError("rank 1 gives up")


def die_and_leave_a_child(request):
    if pid := os.fork():
        (request.path / "child").write_text(str(pid))
        os._exit(3)
    time.sleep(600)
