"""A stand-in for cuda.bindings.driver, backed by host memory.

It lets a daemon pod reach Ready with the ipc transport on a node with no GPU, so that the operator's
part can be tested on real pods. No engine can map what it holds: tests/gpu covers that, on a GPU.
"""

import ctypes
from types import SimpleNamespace

_OK = SimpleNamespace(name="CUDA_SUCCESS")
_allocations = []


def _allocate(size, *_):
    _allocations.append(ctypes.create_string_buffer(size))
    return _OK, ctypes.addressof(_allocations[-1])


def _copy(target, source, size, _stream):
    ctypes.memmove(target, source, size)
    return (_OK,)


_ANSWERS = {
    "cuDeviceGetCount": lambda: (_OK, 1),
    "cuDeviceTotalMem": lambda _: (_OK, 1 << 30),
    "cuDeviceGetUuid": lambda _: (_OK, SimpleNamespace(bytes=b"\x11" * 16)),
    "cuIpcGetMemHandle": lambda _: (_OK, SimpleNamespace(getPtr=lambda: _allocate(64)[1])),
    "cuMemAlloc": _allocate,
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
