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
    content = os.urandom(3 << 20)
    target = torch.empty(len(content), dtype=torch.uint8, device="cuda")
    gpu = devices.find(devices.current_id())
    with gpu.lane(len(content)) as lane, lane.window(target.data_ptr(), len(content)) as window:
        window[:] = content
    with gpu.lane(len(content)) as lane:
        assert bytes(lane.read(target.data_ptr(), len(content))) == content
    assert target.cpu().numpy().tobytes() == content
    assert bool(allocated) != can_register
