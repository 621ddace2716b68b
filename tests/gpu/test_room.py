"""Native mode on the real driver and NVML. The engine is the scripted stand-in for SGLang."""

import os
import signal
from contextlib import ExitStack

import pytest
import torch

from tests.support.native import Machine
from tests.support.processes import eventually
from weightcache import devices

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


@pytest.mark.parametrize("is_full", [False, True])
def test_an_old_engine_is_stopped_only_on_a_full_gpu(tmp_path, socket_dir, is_full):
    with ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)
        machine = Machine(tmp_path, socket_dir, stack)
        machine.use_real_gpu()
        keeper = machine.serve().ready()
        assert keeper.status().config.gpus == [devices.current_id()]
        engine = machine.launch()
        eventually(lambda: keeper.status().tallies)

        free, _ = torch.cuda.mem_get_info()
        ballast = [torch.empty(free - (1 << 30), dtype=torch.uint8, device="cuda")] if is_full else []
        stack.callback(ballast.clear)
        os.kill(machine.running("rank")[0], signal.SIGKILL)
        eventually(lambda: len(machine.records("rank")) == 2)
        keeper.ready()
        assert len(machine.records("stopped")) == is_full
        assert engine.finished()[0] == 75 if is_full else engine.weights() == b"base"
