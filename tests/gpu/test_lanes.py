"""A lane's pinned memory, both ways that it can be had."""

import os

import pytest
import torch

from weightcache.memory import devices

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("can_register", [True, False])
def test_bytes_go_there_and_back(monkeypatch, can_register):
    from weightcache.memory.devices.gpu import driver

    allocated, allocate = [], driver.cuMemHostAlloc
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda *each: allocated.append(each) or allocate(*each))
    if not can_register:
        monkeypatch.setattr(
            driver, "cuMemHostRegister", lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        )
    content, size = os.urandom(24 << 20), 1 << 20  # more windows than a lane has buffers
    target = torch.empty(len(content), dtype=torch.uint8, device="cuda")
    gpu, starts = devices.find(devices.current_id()), range(0, len(content), size)
    with gpu.lane(size) as lane:
        for start in starts:
            with lane.window(target.data_ptr() + start, size) as window:
                window[:] = content[start : start + size]
    with gpu.lane(size) as lane:
        for start in starts:
            with lane.read(target.data_ptr() + start, size) as view:
                assert bytes(view) == content[start : start + size]
    assert target.cpu().numpy().tobytes() == content
    assert bool(allocated) != can_register
