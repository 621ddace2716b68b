import pytest
import torch

from weightcache.engines.replay.scratch import Scratch, large_blocks_kept_whole

pytestmark = pytest.mark.gpu


def test_a_table_that_is_made_after_a_large_weight_holds_none_of_its_memory():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with large_blocks_kept_whole():
        Scratch(torch.device("cuda", 0)).take(torch.empty(1 << 28, device="cuda:0"))
        during = torch.empty(4 << 20, device="cuda:0")
    after = torch.empty_like(during)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2 * (during.nbytes + after.nbytes)
