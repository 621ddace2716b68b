"""A stand-in for cuda.bindings.driver, backed by host memory.

It lets a keeper reach Ready with vmm or ipc on a node with no GPU, so that the operator's part can be
tested on real pods. No engine can map what it holds: tests/gpu covers that, on a GPU.
"""

import ctypes
import hashlib
import os
import socket
import uuid
from types import SimpleNamespace

_OK = SimpleNamespace(name="CUDA_SUCCESS")
_allocations = []


def _allocate(size, *_):
    _allocations.append(ctypes.create_string_buffer(size))
    return _OK, ctypes.addressof(_allocations[-1])


def _copy(target, source, size, _stream):
    ctypes.memmove(target, source, size)
    return (_OK,)


def _gpus():
    """Those that the runtime is told to give, or else one of this pod's own."""
    named = [each for each in os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if each[:4] == "GPU-"]
    return [uuid.UUID(each[4:]).bytes for each in named] or [
        hashlib.md5(socket.gethostname().encode()).digest()
    ]


def _record():
    return SimpleNamespace(location=SimpleNamespace())


CUmemAllocationProp = CUmemAccessDesc = _record
CUstream = int
_ANSWERS = {
    "cuDeviceGetCount": lambda: (_OK, len(_gpus())),
    "cuDeviceGet": lambda index: (_OK, index),
    "cuDeviceGetAttribute": lambda *_: (_OK, 9),
    "cuDeviceTotalMem": lambda _: (_OK, 1 << 30),
    "cuDeviceGetUuid": lambda index: (_OK, SimpleNamespace(bytes=_gpus()[index])),
    "cuIpcGetMemHandle": lambda _: (_OK, SimpleNamespace(getPtr=lambda: _allocate(64)[1])),
    "cuMemAddressReserve": _allocate,
    "cuMemAlloc": _allocate,
    "cuMemExportToShareableHandle": lambda *_: (_OK, os.memfd_create("stand-in")),
    "cuMemGetAllocationGranularity": lambda *_: (_OK, 4096),
    "cuMemHostAlloc": _allocate,
    "cuMemcpyHtoDAsync": _copy,
}


class _Flags:
    def __getattr__(self, name):
        return 0


def __getattr__(name):
    if name.startswith("CU"):
        return _Flags()
    if name.startswith("cu"):
        return _ANSWERS.get(name, lambda *_: (_OK, 0))
    raise AttributeError(name)
