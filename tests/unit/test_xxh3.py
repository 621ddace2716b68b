"""The GPU's digest kernel, compiled for the host as a stand-in, and its part in a fill."""

import ctypes
import random
import shutil
import subprocess

import pytest
import torch

from tests.support.models import BytesReader, run_digest
from weightcache import DeviceError
from weightcache.engines.stored.job import Extent
from weightcache.memory import digests
from weightcache.memory.devices import Place, xxh3
from weightcache.memory.devices.host import Host
from weightcache.memory.digests import Span
from weightcache_daemon.builder import fill, layout

# A warp's threads are coroutines, which take turns at each shuffle.
ON_THE_HOST = f"""
#include <ucontext.h>
#define __device__ static
#define __global__
#define __noinline__
#define __umul64hi(a, b) (u64)((unsigned __int128)(a) * (b) >> 64)
static struct {{ unsigned x; }} blockIdx, threadIdx;
static ucontext_t launcher, threads[32];
static unsigned long long offered[32], shown[32];
static char stacks[32][1 << 16];
static unsigned long long __shfl_sync(unsigned, unsigned long long own, int thread) {{
    offered[threadIdx.x] = own;
    swapcontext(threads + threadIdx.x, &launcher);
    return shown[thread];
}}
#include "{xxh3.SOURCE}"
static Row* table;
static int running;
static void run() {{ digest(table), running--; }}
extern "C" void launch(Row* rows, u64 count) {{
    for (table = rows, blockIdx.x = 0; blockIdx.x < count; blockIdx.x++) {{
        for (running = 0; running < 32; running++) {{
            getcontext(threads + running);
            threads[running].uc_stack = {{stacks[running], 0, sizeof *stacks}};
            threads[running].uc_link = &launcher;
            makecontext(threads + running, run, 0);
        }}
        while (running) {{
            for (threadIdx.x = 0; threadIdx.x < 32; threadIdx.x++)
                swapcontext(&launcher, threads + threadIdx.x);
            __builtin_memcpy(shown, offered, sizeof shown);
        }}
    }}
}}
"""


class Emulated(Host):
    takes = staticmethod(xxh3.Xxh3.takes)

    def __init__(self, library):
        self._launch, self.taken, self.preparations = ctypes.CDLL(library).launch, [], 0
        self._launch.argtypes = ctypes.c_void_p, ctypes.c_uint64

    def digester(self, total_bytes):
        return self

    def prepare(self):
        self.preparations += 1

    def digest(self, runs):
        self.taken += runs
        return xxh3.by_kernel(runs, self._launch)


@pytest.fixture
def device(tmp_path, unavailable):
    if not shutil.which("c++"):
        unavailable("needs a C++ compiler")
    command = ["c++", "-shared", "-fPIC", "-o", tmp_path / "xxh3.so", "-x", "c++", "-"]
    subprocess.run(command, input=ON_THE_HOST, text=True, check=True)
    return Emulated(tmp_path / "xxh3.so")


def test_the_kernel_agrees_with_the_library_at_every_length(device):
    data = random.Random(0).randbytes(digests.CHUNK_BYTES)
    memory = torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()
    sizes = [*range(241, 3200), len(data) - 1, len(data)]
    sizes += [1024 * blocks + more for blocks in range(3, 19) for more in (0, 1, 65)]
    found = device.digest([Place(memory.data_ptr(), size) for size in sizes])
    assert found == [run_digest(data[:size]) for size in sizes]


@pytest.mark.parametrize("works", [True, False])
def test_a_fill_has_the_same_digests_whoever_computes_them(device, monkeypatch, caplog, works):
    def refuse(places):
        raise DeviceError("no compiler")

    if not works:
        monkeypatch.setattr(device, "digest", refuse)
    sizes_and_leads = [(240, 0), (241, 0), (0, 0), (5000, 2), (3000, 0)]
    sizes_and_leads += [(2 * 4096 + 7, 0), (3 * 4096 + 241, 0)]
    monkeypatch.setattr(digests, "CHUNK_BYTES", 4096)
    contents = [random.Random(size).randbytes(size) for size, _ in sizes_and_leads]
    extents = [
        Extent(Span(BytesReader(data), 0, size), (), lead=lead)
        for data, (size, lead) in zip(contents, sizes_and_leads, strict=True)
    ]
    (segment,) = layout.plan(extents)
    memory = torch.empty(segment.size, dtype=torch.uint8)
    found = fill.fill(device, [segment], [memory.data_ptr()], lambda done: None)
    assert list(found.values()) == [run_digest(data, 4096) for data in contents]
    assert [each.size for each in device.taken] == [241, 3000, 3 * 4096 + 241] * works
    assert device.preparations == 1
    assert ("slower: no compiler" in caplog.text) != works
