"""Each way of laying weights out that SGLang runs on a CPU."""

import pytest

from tests.sglang.servers import SMALL, Server
from tests.support.keys import keyed
from tests.support.processes import free_address
from tests.vllm.checkpoints import CASES

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("bf16-experts", "--tp=2"),
        ("bf16-experts", "--tp=2 --ep=2"),
        ("bf16-experts", "--tp=2 --attn-dp-size=2"),
        ("bf16-dense", "--dp=2"),
        ("bf16-dense", "--pp-size=2"),
    ],
)
def test_each_rank_attaches_to_its_own_shard(site, tmp_path, case, layout):
    arguments = [*CASES[case].make(tmp_path), *SMALL, *layout.split()]
    expected = site.from_disk(tmp_path, arguments, Server.answer)
    keeper = site.keeper(tmp_path, arguments).ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert [each.leases for each in keeper.status().shards] == [1, 1]


def test_two_nodes_build_together_and_each_attaches_to_its_own_keeper(sites, tmp_path):
    arguments, leader = [*CASES["bf16-dense"].make(tmp_path), *SMALL, "--tp=2"], free_address()
    nodes, span = [sites(name, **keyed()) for name in "ab"], ["--nodes=2", f"--leader={leader}"]
    expected = nodes[0].from_disk(tmp_path, arguments, Server.answer)
    first = nodes[0].keeper(tmp_path, arguments, *span, f"--status-address={leader}")
    second = nodes[1].keeper(tmp_path, arguments, *span, "--node-rank=1").ready()
    first.ready()

    arguments += ["--nnodes=2", f"--dist-init-addr={free_address()}"]
    nodes[1].server(tmp_path, [*arguments, "--node-rank=1"], ["launch"])
    assert nodes[0].server(tmp_path, arguments, ["launch"]).answer() == expected
    assert first.hits() == second.hits() == {"hit": 1}
