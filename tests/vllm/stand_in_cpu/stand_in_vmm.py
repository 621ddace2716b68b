"""A stand-in for a GPU's virtual memory, for vLLM's extensible KV cache. Handles are memory files."""

import ctypes
import glob
import mmap
import os
from contextlib import suppress
from unittest import mock

import torch
from vllm.utils import extensible_tensor, vmm_driver
from vllm.v1.worker import extensible_kv_cache, gpu_worker

with suppress(ModuleNotFoundError):  # in a pod with no label, whose fixed KV cache needs none of it
    from weightcache.engines.vllm.takeover.kv import room, sizes
    from weightcache.memory import devices

# Processes with the same value share one small GPU. Without it, each has a large one.
SHARED = os.environ.get("STAND_IN_GPU", "")
# With this the shared one is larger, as a test holds most of it, and a core takes some for itself.
IS_TIGHT = "STAND_IN_TIGHT" in os.environ
MEMORY_BYTES = (64 if IS_TIGHT else 8) << 20 if SHARED else 4 << 30
_NO_ACCESS, _FIXED, _UNRESERVED = 0, 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Driver:
    mapped = 0
    export_fd = import_fd = staticmethod(os.dup)
    release = staticmethod(os.close)

    def ensure_context(self, _):
        pass

    def granularity(self, _):
        return mmap.PAGESIZE

    def reserve(self, size):
        return _libc.mmap(None, size, _NO_ACCESS, _UNRESERVED, -1, 0)

    def create(self, size, *_):
        if SHARED and size > self.free_bytes():
            raise RuntimeError("out of memory")
        os.truncate(handle := os.memfd_create(self._name()), size)
        return handle

    def free_bytes(self):
        """As on a GPU, an allocation lasts while any process has a descriptor of it."""
        sizes, link = {}, f"/memfd:{self._name()} (deleted)"
        for path in glob.glob("/proc/[0-9]*/fd/*") if SHARED else ():
            with suppress(OSError):
                if os.readlink(path) == link:
                    sizes[found.st_ino] = (found := os.stat(path)).st_size
        return MEMORY_BYTES - (sum(sizes.values()) if SHARED else self.mapped)

    def _name(self):
        return f"stand-in-kv{SHARED}-{torch.distributed.get_rank() if SHARED else ''}"

    def map(self, address, size, handle):
        assert os.fstat(handle).st_size == size
        _libc.mmap(address, size, _NO_ACCESS, mmap.MAP_SHARED | _FIXED, handle, 0)
        self.mapped += size

    def set_access(self, address, size, _):
        _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address, size):
        _libc.mmap(address, size, _NO_ACCESS, _UNRESERVED | _FIXED, -1, 0)
        self.mapped -= size


class Tensor(extensible_tensor.ExtensibleTensor):
    def __init__(self, size, device, **options):
        super().__init__(size, "cuda:0", **options)


def _view(address, size, _):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _extend(runner, _config, blocks):
    runner.extensible_kv_cache.commit(blocks, shrink=True)
    size = runner.extensible_kv_cache.physical_bytes / 2**30
    gpu_worker.logger.info("Extended KV cache to %d blocks (%.2f GiB).", blocks, size)


def make_context():
    if IS_TIGHT:
        Driver().create(sizes._OUTSIDE_TORCH_BYTES)


def install():
    driver = Driver()
    vmm_driver.CudaVmmDriver = lambda: driver
    extensible_tensor.uint8_tensor_from_ptr, extensible_tensor._MIN_GRANULARITY = _view, mmap.PAGESIZE
    extensible_kv_cache.ExtensibleTensor = Tensor
    gpu_worker.vmm_unavailable_reason = lambda *_: None
    gpu_worker.extend_kv_cache = _extend
    room._SPARE_BYTES, room.passing_bytes = 0, [0]  # it holds only KV memory
    if SHARED:
        sizes._CORE_BYTES, sizes._OUTSIDE_TORCH_BYTES = 1 << 20, 0
        extensible_kv_cache.measure_kv_cache_bytes.__kwdefaults__["margin_floor_bytes"] = 1 << 20
    if IS_TIGHT:
        sizes._CORE_BYTES = sizes._OUTSIDE_TORCH_BYTES = 3 << 20
    room.used_bytes = lambda: {devices.current_id(): driver.mapped}
    torch.cuda.set_per_process_memory_fraction = lambda *_: None
    mock.patch.multiple(
        torch.accelerator,
        current_device_index=lambda: 0,
        memory_reserved=lambda *_: 0,
        get_memory_info=lambda *_: (driver.free_bytes(), MEMORY_BYTES),
        synchronize=lambda *_: None,
    ).start()
