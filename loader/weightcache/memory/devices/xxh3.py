"""Digests on a GPU, by the kernel in xxh3.cu. On the host they take a third of a fill's CPU time."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from weightcache.errors import DeviceError
from weightcache.memory.devices.base import Place
from weightcache.memory.devices.gpu import Gpu, call, driver, gpu_facts

SOURCE = Path(__file__).with_name("xxh3.cu")
THREADS_PER_INPUT = 4
_THREADS_PER_BLOCK = 32  # few, to reach every multiprocessor
_PAIR = struct.Struct("QQ")
_MASK = (1 << 64) - 1


class Xxh3:
    def __init__(self, gpu: Gpu) -> None:
        """Compiles in the background."""
        self._gpu = gpu
        pool = ThreadPoolExecutor(1)
        self._code = pool.submit(compile_for, str(gpu_facts(gpu.id).architecture))
        pool.shutdown(wait=False)

    @staticmethod
    def takes(place: Place) -> bool:
        return place.size > 240 and place.address % 16 == 0

    def digest(self, places: Sequence[Place]) -> list[bytes]:
        code, threads = self._code.result(), THREADS_PER_INPUT * len(places)
        inputs = (ctypes.c_uint64 * (2 * len(places)))(*chain(*places))
        results = ctypes.create_string_buffer(threads * _PAIR.size)
        with self._gpu.current(), ExitStack() as undo:
            module = call(driver.cuModuleLoadData, code)
            undo.callback(call, driver.cuModuleUnload, module)
            inputs_at = int(call(driver.cuMemAlloc, ctypes.sizeof(inputs) + len(results)))
            undo.callback(call, driver.cuMemFree, inputs_at)
            results_at = inputs_at + ctypes.sizeof(inputs)
            call(driver.cuMemcpyHtoD, inputs_at, ctypes.addressof(inputs), ctypes.sizeof(inputs))
            kernel = call(driver.cuModuleGetFunction, module, b"digest")
            grid, block = (-(-threads // _THREADS_PER_BLOCK), 1, 1), (_THREADS_PER_BLOCK, 1, 1)
            arguments = (inputs_at, len(places), results_at), (ctypes.c_void_p,) * 3
            call(driver.cuLaunchKernel, kernel, *grid, *block, 0, driver.CUstream(0), arguments, 0)
            call(driver.cuMemcpyDtoH, ctypes.addressof(results), results_at, len(results))
        return finish(places, results.raw)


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


def finish(places: Sequence[Place], results: bytes) -> list[bytes]:
    """XXH3's last steps, on what the kernel's threads have written."""
    digests = []
    for place, terms in zip(places, struct.iter_unpack(f"{2 * THREADS_PER_INPUT}Q", results), strict=True):
        low = _avalanche(place.size * 0x9E3779B185EBCA87 + sum(terms[::2]))
        high = _avalanche(~(place.size * 0xC2B2AE3D27D4EB4F) + sum(terms[1::2]))
        digests.append(struct.pack(">QQ", high, low))
    return digests


def _avalanche(word: int) -> int:
    word &= _MASK
    word = (word ^ word >> 37) * 0x165667919E3779F9 & _MASK
    return word ^ word >> 32
