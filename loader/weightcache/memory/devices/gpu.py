"""An NVIDIA GPU, through the CUDA driver. Importing this module does not start CUDA."""

from __future__ import annotations

import functools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from weightcache.errors import DeviceError
from weightcache.memory.devices.base import Digester, Facts, Lane

try:
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError("a GPU needs the package cuda-bindings; install it") from error

if TYPE_CHECKING:
    import torch

__all__ = ["Gpu", "call", "driver", "gpu_facts", "index_of", "visible_gpus"]

_KERNEL_FROM_BYTES = 4 << 30  # the host digests less in the time that the kernel takes to compile


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the driver. Return the call's one output, if it has any."""
    result, *outputs = function(*arguments)
    if result.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise DeviceError(
            f"{function.__name__} ran out of memory; free the GPU or use a larger one", reason="OutOfMemory"
        )
    if result.name != "CUDA_SUCCESS":
        raise DeviceError(f"{function.__name__} failed with {result.name}")
    return outputs[0] if outputs else None


@functools.cache
def visible_gpus() -> list[str]:
    """UUIDs, in the order that CUDA and torch number them."""
    try:
        call(driver.cuInit, 0)
    except Exception as error:  # what the bindings raise for a missing libcuda varies by version
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            f"no GPU can be used ({cause}); check the NVIDIA driver and that this process is given a GPU",
            reason="NoGPU",
        ) from None
    handles = [call(driver.cuDeviceGet, index) for index in range(call(driver.cuDeviceGetCount))]
    return [f"GPU-{uuid.UUID(bytes=bytes(call(driver.cuDeviceGetUuid, each).bytes))}" for each in handles]


def index_of(gpu_id: str) -> int:
    visible = visible_gpus()
    if gpu_id not in visible:
        raise DeviceError(
            f"the weights are on {gpu_id} and this process sees {', '.join(visible) or 'no GPU'}; "
            "check CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES"
        )
    return visible.index(gpu_id)


def gpu_facts(gpu_id: str) -> Facts:
    device = call(driver.cuDeviceGet, index_of(gpu_id))
    asked = driver.CUdevice_attribute
    major = call(driver.cuDeviceGetAttribute, asked.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(driver.cuDeviceGetAttribute, asked.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return Facts(int(call(driver.cuDeviceTotalMem, device)), f"sm_{major}{minor}")


class Gpu:
    """Works in the GPU's primary context, which torch uses too."""

    def __init__(self, gpu_id: str) -> None:
        self.id = gpu_id
        self.index = index_of(gpu_id)
        self._context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, self.index))

    @contextmanager
    def current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    @contextmanager
    def lane(self, window_bytes: int) -> Iterator[Lane]:
        from weightcache.memory.devices.pinned import PinnedLane

        with self.current(), ExitStack() as cleanup:
            yield PinnedLane(window_bytes, cleanup)

    def digester(self, total_bytes: int) -> Digester | None:
        from weightcache.memory.devices.xxh3 import Xxh3

        return Xxh3(self) if total_bytes >= _KERNEL_FROM_BYTES else None

    def copy(self, target: int, source: int, size: int) -> None:
        with self.current():
            call(driver.cuMemcpyAsync, target, source, size, driver.CUstream(0))

    def wait(self) -> None:
        with self.current():
            call(driver.cuCtxSynchronize)

    def wrap(self, address: int, size: int, release: Callable[[], None]) -> torch.Tensor:
        import torch

        memory = _Memory(address, size)
        weakref.finalize(memory, release).atexit = False
        if not torch.backends.cuda.is_built():
            raise DeviceError(f"the weights are on a GPU, which torch {torch.__version__} cannot use")
        return torch.as_tensor(memory, device=torch.device("cuda", self.index))

    def when_idle(self, unmap: Callable[[], None]) -> Callable[[], None]:
        """`unmap`, made safe to call from any thread and while queued kernels still read the memory."""
        owner = os.getpid()

        def run() -> None:
            if os.getpid() == owner:  # a forked child has no CUDA state of its own to undo
                with self.current():
                    call(driver.cuCtxSynchronize)
                    unmap()

        return run


class _Memory:
    def __init__(self, address: int, size: int) -> None:
        # torch refuses memory that is marked read-only, so it is left to the mapping to enforce that.
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }
