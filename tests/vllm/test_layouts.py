"""vLLM's own parallel layouts, whose ranks would each need a GPU."""

import pytest

from tests.support.keys import keyed
from tests.support.processes import CLI, eventually, free_address, free_port
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER, ON_GPU, Process

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(ON_GPU, reason="these have several ranks on one device, which only a CPU allows"),
]


@pytest.mark.parametrize(
    ("case", "layout", "ranks"),
    [
        ("bf16-dense", ["-tp=2", "-pp=2"], 4),
        ("bf16-experts", ["-dp=2", "--enable-expert-parallel"], 2),
    ],
)
def test_each_rank_attaches_to_its_own_shard(site, tmp_path, case, layout, ranks):
    arguments = [*CASES[case].make(tmp_path), *EAGER, *layout]
    keeper = site.keeper(tmp_path, arguments).ready()
    expected = site.from_disk(tmp_path, arguments)
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert [each.leases for each in keeper.status().shards] == [1] * ranks


def test_two_nodes_build_together_and_again_when_one_has_lost_its_weights(sites, tmp_path):
    arguments, leader = [*CASES["bf16-dense"].make(tmp_path), *EAGER, "-tp=2"], free_address()
    nodes, span = [sites(name, **keyed()) for name in "ab"], ["--nodes=2", f"--leader={leader}"]
    first = nodes[0].keeper(tmp_path, arguments, *span, f"--status-address={leader}")
    second = nodes[1].keeper(tmp_path, arguments, *span, "--node-rank=1").ready()
    (before,) = first.ready().status().shards

    second.kill()
    second = nodes[1].keeper(tmp_path, arguments, *span, "--node-rank=1").ready()
    eventually(lambda: first.status().ready)
    assert [each.key.generation != before.key.generation for each in first.status().shards] == [True]

    expected = nodes[0].from_disk(tmp_path, arguments)
    arguments += ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    follower = [*CLI, "launch", "--", "vllm", "serve", tmp_path, *arguments, "--node-rank=1", "--headless"]
    nodes[1].start(Process, follower)
    assert nodes[0].server(tmp_path, arguments, ["launch"]).answer() == expected
    assert first.hits() == second.hits() == {"hit": 1}
