"""The digest kernel on a real GPU."""

import random

import pytest
import torch

from tests.support.models import run_digest
from weightcache import DeviceError
from weightcache.memory import devices

pytestmark = pytest.mark.gpu


def test_it_agrees_with_the_library():
    data = random.Random(0).randbytes(9 << 20)
    memory = torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()
    stretches = [(16 * size, size) for size in [*range(241, 18_000), 1 << 19]]
    stretches += [(512, 8 << 20), (0, len(data))]
    digester = devices.find(devices.current_id()).digester(1 << 40)
    found = digester.digest([devices.Place(memory.data_ptr() + start, size) for start, size in stretches])
    assert found == [run_digest(data[start : start + size]) for start, size in stretches]


def test_a_gpu_that_the_compiler_does_not_know_is_a_device_error():
    from weightcache.memory.devices.xxh3 import compile_for

    with pytest.raises(DeviceError, match="compiling for sm_999 failed"):
        compile_for("sm_999")
