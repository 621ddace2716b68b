"""GPU memory as NVML sees it."""

import pynvml

MIB = 1 << 20


def used_bytes():
    """Over all GPUs, from their totals: NVML lists no process for memory that a descriptor alone holds."""
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
