"""GPU memory from an ordinary allocation, shared as a CUDA IPC handle while its exporter lives."""

import ctypes

from weightcache.errors import DeviceError, ProtocolError
from weightcache.memory.devices.gpu import Gpu, call, driver
from weightcache.memory.transports.base import Allocation, Handle, Mapping

_HANDLE_BYTES = 64
_LARGE_PAGE = 2 << 20
# The driver will not open a handle in the process that made it.
_own_addresses: dict[bytes, int] = {}


class Ipc:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def allocate(self, size: int) -> Allocation:
        with self._gpu.current():
            # Whole large pages: any other size is slow to open.
            address = call(driver.cuMemAlloc, size + -size % _LARGE_PAGE)
            native = call(driver.cuIpcGetMemHandle, address)
        handle = ctypes.string_at(native.getPtr(), _HANDLE_BYTES)
        _own_addresses[handle] = int(address)
        return Allocation(int(address), lambda: handle)

    def map(self, handle: Handle, size: int) -> Mapping:
        if not isinstance(handle, bytes) or len(handle) != _HANDLE_BYTES:
            raise ProtocolError("the keeper sent something other than a CUDA IPC handle; restart it")
        if handle in _own_addresses:
            return Mapping(_own_addresses[handle], lambda: None)
        native = driver.CUipcMemHandle()
        ctypes.memmove(native.getPtr(), handle, _HANDLE_BYTES)
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        try:
            with self._gpu.current():
                address = call(driver.cuIpcOpenMemHandle, native, flags)
        except DeviceError as error:
            raise DeviceError(
                f"{error}; with the ipc transport the daemon must be alive and share its IPC and PID "
                "namespaces with the engine, which the vmm transport does not need"
            ) from None
        return Mapping(int(address), self._gpu.when_idle(lambda: call(driver.cuIpcCloseMemHandle, address)))
