"""Digests on a GPU, by the kernel in xxh3.cu. On the host they take a third of a fill's CPU time."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from pathlib import Path

from weightcache.errors import DeviceError
from weightcache.memory import digests
from weightcache.memory.devices.base import Place
from weightcache.memory.devices.gpu import Gpu, call, driver, gpu_facts

SOURCE = Path(__file__).with_name("xxh3.cu")
_THREADS_PER_CHUNK = 32
# As many as a chunk's address and size take.
_DIGEST_BYTES = 16


class Xxh3:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    @staticmethod
    def takes(run: Place) -> bool:
        last_chunk = run.size and (run.size - 1) % digests.CHUNK_BYTES + 1
        return last_chunk > 240 and run.address % 16 == 0

    def prepare(self) -> None:
        with suppress(DeviceError):  # `digest` raises it again
            self._code()

    def digest(self, runs: Sequence[Place]) -> list[bytes]:
        return by_kernel(runs, self._launch)

    def _code(self) -> bytes:
        return compile_for(str(gpu_facts(self._gpu.id).architecture))

    def _launch(self, table: int, count: int) -> None:
        with self._gpu.current(), ExitStack() as undo:
            module = call(driver.cuModuleLoadData, self._code())
            undo.callback(call, driver.cuModuleUnload, module)
            on_gpu = int(call(driver.cuMemAlloc, count * _DIGEST_BYTES))
            undo.callback(call, driver.cuMemFree, on_gpu)
            call(driver.cuMemcpyHtoD, on_gpu, table, count * _DIGEST_BYTES)
            kernel = call(driver.cuModuleGetFunction, module, b"digest")
            shape, arguments = (count, 1, 1, _THREADS_PER_CHUNK, 1, 1), ((on_gpu,), (ctypes.c_void_p,))
            call(driver.cuLaunchKernel, kernel, *shape, 0, driver.CUstream(0), arguments, 0)
            call(driver.cuMemcpyDtoH, table, on_gpu, count * _DIGEST_BYTES)


def by_kernel(runs: Sequence[Place], launch: Callable[[int, int], None]) -> list[bytes]:
    """`launch` gets a table of chunks, by address and length, and puts each one's digest in its row."""
    table, step = array("Q"), digests.CHUNK_BYTES
    for address, size in runs:
        for start in range(0, size, step):
            table.extend((address + start, min(step, size - start)))
    launch(table.buffer_info()[0], len(table) // 2)
    found, ends = table.tobytes(), accumulate(-(-run.size // step) * _DIGEST_BYTES for run in runs)
    return [digests.combine([found[start:end]]) for start, end in pairwise([0, *ends])]


@functools.cache
def compile_for(architecture: str) -> bytes:
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], [])
    except Exception as error:  # what the bindings raise for a missing library varies by version
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC cannot be loaded ({cause})") from None
    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
        if result.name != "NVRTC_SUCCESS":
            raise DeviceError(f"compiling for {architecture} failed with {result.name}")
        code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
