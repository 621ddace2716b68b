"""A real load beside cached tensors, where waiting parameters have addresses that the driver has reserved."""

import gc
from contextlib import nullcontext

import pytest
import torch

from tests.unit.test_replay import Load
from tests.unit.test_sharing import addresses, tensors_of
from weightcache.engines.replay.sharing import load_sharing
from weightcache.errors import CacheMissError

pytestmark = pytest.mark.gpu

WIDTH = 4096
WEIGHT_BYTES = 4 * WIDTH * WIDTH


class OnGpu(Load):
    device = torch.device("cuda", 0)

    def run(self, on_built, processing):
        def read_on_the_host(model, read, pass_over):
            with torch.device("cpu"):
                on_built(model, read, pass_over)

        with self.device:
            return super().run(read_on_the_host, processing)


@pytest.fixture
def cached():
    model = OnGpu(WIDTH).run(lambda model, read, _: read(), nullcontext)
    gc.collect()  # or what earlier tests have left would make room later
    torch.cuda.empty_cache()
    yield model
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_equal_tensors_are_shared_and_take_no_memory_afterwards(cached):
    before = torch.cuda.memory_allocated()
    model, passing_bytes = load_sharing(OnGpu(WIDTH), tensors_of(cached))
    assert addresses(model) == addresses(cached)
    assert (passing_bytes, torch.cuda.memory_allocated()) == (3 * WEIGHT_BYTES, before)


def test_a_load_that_would_pass_torchs_cap_is_a_miss(cached):
    cap = torch.cuda.memory_reserved() + 2.5 * WEIGHT_BYTES
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with pytest.raises(CacheMissError, match="more GPU memory at once"):
        load_sharing(OnGpu(WIDTH), tensors_of(cached))
