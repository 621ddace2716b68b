"""GPU memory from CUDA's virtual memory calls, shared as a descriptor that owns it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from weightcache.memory.devices.gpu import Gpu, call, driver
from weightcache.memory.transports.base import Allocation, Handle, Mapping

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


class Vmm:
    def __init__(self, gpu: Gpu, on_host: bool = False) -> None:
        self._gpu = gpu
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _DESCRIPTOR
        self._properties.location.type = _ON_DEVICE
        self._properties.location.id = gpu.index
        if on_host:
            nearest = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
            node = call(driver.cuDeviceGetAttribute, nearest, call(driver.cuDeviceGet, gpu.index))
            self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
            self._properties.location.id = max(node, 0)  # -1 where there is only one
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granule: int = call(driver.cuMemGetAllocationGranularity, self._properties, minimum)

    def allocate(self, size: int) -> Allocation:
        with self._gpu.current():
            memory = call(driver.cuMemCreate, self._rounded(size), self._properties, 0)
            descriptor = int(call(driver.cuMemExportToShareableHandle, memory, _DESCRIPTOR, 0))
            writable = self._map(memory, size, driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)

        def export() -> Handle:
            writable.close()
            return descriptor

        return Allocation(writable.address, export)

    def map(self, handle: Handle, size: int) -> Mapping:
        with self._gpu.current():
            memory = call(driver.cuMemImportFromShareableHandle, handle, _DESCRIPTOR)
            return self._map(memory, size, driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ)

    def reserve(self, size: int) -> int:
        with self._gpu.current():
            return int(call(driver.cuMemAddressReserve, size, 0, 0, 0))

    def back(self, addresses: Sequence[int], size: int) -> Callable[[], None]:
        access = self._access(driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        with self._gpu.current(), ExitStack() as undo:
            memory = call(driver.cuMemCreate, size, self._properties, 0)
            undo.callback(call, driver.cuMemRelease, memory)
            for address in addresses:
                call(driver.cuMemMap, address, size, 0, memory, 0)
                undo.callback(call, driver.cuMemUnmap, address, size)
                call(driver.cuMemSetAccess, address, size, [access], 1)
            return self._gpu.when_idle(undo.pop_all().close)

    def _access(self, flags: Any) -> Any:
        access = driver.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = self._gpu.index
        access.flags = flags
        return access

    def _rounded(self, size: int) -> int:
        return size + -size % self.granule

    def _map(self, memory: Any, size: int, flags: Any) -> Mapping:
        """Takes over the memory's CUDA handle."""
        size, access = self._rounded(size), self._access(flags)
        with ExitStack() as undo:
            undo.callback(call, driver.cuMemRelease, memory)
            address = call(driver.cuMemAddressReserve, size, 0, 0, 0)
            undo.callback(call, driver.cuMemAddressFree, address, size)
            call(driver.cuMemMap, address, size, 0, memory, 0)
            undo.callback(call, driver.cuMemUnmap, address, size)
            call(driver.cuMemSetAccess, address, size, [access], 1)
            return Mapping(int(address), self._gpu.when_idle(undo.pop_all().close))
