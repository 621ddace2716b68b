"""The GPU's digest kernel, compiled for the host as a stand-in, and its part in a fill."""

import ctypes
import random
import shutil
import subprocess
from itertools import chain

import pytest
import torch
import xxhash

from tests.support.models import BytesReader, run_digest
from weightcache import DeviceError
from weightcache.engines.stored.job import Extent
from weightcache.memory import digests
from weightcache.memory.devices import Place, xxh3
from weightcache.memory.devices.host import Host
from weightcache.memory.digests import Span
from weightcache_daemon.builder import fill, layout

ON_THE_HOST = f"""
#define __device__ static
#define __global__
#define __noinline__
#define __umul64hi(a, b) (u64)((unsigned __int128)(a) * (b) >> 64)
static struct {{ unsigned x; }} blockIdx, blockDim = {{1}}, threadIdx;
#include "{xxh3.SOURCE}"
extern "C" void launch(const Input* inputs, u64 count, Pair* results) {{
    for (blockIdx.x = 0; blockIdx.x < 4 * count + 9; blockIdx.x++) digest(inputs, count, results);
}}
"""


class Emulated(Host):
    takes = staticmethod(xxh3.Xxh3.takes)

    def __init__(self, library):
        self._library, self.taken = ctypes.CDLL(library), []

    def digester(self, total_bytes):
        return self

    def digest(self, places):
        self.taken += places
        inputs = (ctypes.c_uint64 * (2 * len(places)))(*chain(*places))
        results = torch.zeros(len(places), 8, dtype=torch.int64)
        self._library.launch(inputs, ctypes.c_uint64(len(places)), ctypes.c_void_p(results.data_ptr()))
        return xxh3.finish(places, results.numpy().tobytes())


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
    found = device.digest([Place(memory.data_ptr(), size) for size in sizes])
    assert found == [xxhash.xxh3_128_digest(data[:size]) for size in sizes]


@pytest.mark.parametrize("works", [True, False])
def test_a_fill_has_the_same_digests_whoever_computes_them(device, monkeypatch, caplog, works):
    def refuse(places):
        raise DeviceError("no compiler")

    if not works:
        monkeypatch.setattr(device, "digest", refuse)
    sizes_and_leads = [(240, 0), (241, 0), (0, 0), (5000, 2), (digests.CHUNK_BYTES + 7, 0), (3000, 0)]
    contents = [random.Random(size).randbytes(size) for size, _ in sizes_and_leads]
    extents = [
        Extent(Span(BytesReader(data), 0, size), (), lead=lead)
        for data, (size, lead) in zip(contents, sizes_and_leads, strict=True)
    ]
    (segment,) = layout.plan(extents)
    memory = torch.empty(segment.size, dtype=torch.uint8)
    found = fill.fill(device, [segment], [memory.data_ptr()], lambda done: None)
    assert list(found.values()) == list(map(run_digest, contents))
    assert [each.size for each in device.taken] == [241, digests.CHUNK_BYTES, 3000] * works
    assert ("slower: no compiler" in caplog.text) != works
