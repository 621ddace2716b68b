"""Each way of laying weights out that SGLang runs on a CPU."""

import pytest

from tests.sglang.servers import SMALL
from tests.vllm.checkpoints import CASES


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "layout"), [("bf16-experts", "--tp=2"), ("bf16-dense", "--dp=2"), ("bf16-dense", "--pp-size=2")]
)
def test_each_rank_attaches_to_its_own_shard(site, tmp_path, case, layout):
    arguments = [*CASES[case].make(tmp_path), *SMALL, layout]
    expected = site.from_disk(tmp_path, arguments, lambda server: server.answer())
    keeper = site.keeper(tmp_path, arguments).ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert [each.leases for each in keeper.status().shards] == [1, 1]
