"""Frees, in place, all that a builder's kernels have left. It starts nothing that was not in use."""

import gc
import sys

from weightcache.protocol import messages as pb


def sweep() -> pb.Swept:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return pb.Swept()
    gpus = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    before = sum(map(torch.cuda.memory_reserved, gpus))
    for index in gpus:
        torch.cuda.synchronize(index)  # every stream: a queued kernel may still need its workspace
    free_workspaces()
    return pb.Swept(before_bytes=before, after_bytes=sum(map(torch.cuda.memory_reserved, gpus)))


def free_workspaces() -> None:
    import torch

    from weightcache.tuning import flashinfer

    # Private, and it covers cuBLASLt too. Without it they stay, and the measurement says so.
    if clear := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):
        clear()
    flashinfer.free_buffers()
    gc.collect()
    torch.cuda.empty_cache()
