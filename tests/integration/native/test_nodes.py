"""A replica that spans nodes."""

import os
import signal

from tests.support.native import write_model
from tests.support.processes import (
    assert_one_line_failure,
    eventually,
    free_address,
)


def node(machine, rank, leader):
    own = ["--status-address", leader] * (rank == 0)
    return machine.serve(
        "--tensor-parallel=4", "--nodes=2", f"--node-rank={rank}", f"--leader={leader}", *own
    )


def test_nodes_are_ready_only_together_and_restart_together(make):
    machines, address = [make(name) for name in "ab"], free_address()
    keepers = [node(machines[0], 0, address)]
    eventually(lambda: keepers[0].status().stage == "Gathering")
    machines[1].set("hold-load")
    keepers.append(node(machines[1], 1, address))
    eventually(lambda: len(list(machines[0].folder.glob("*/*.sock"))) == 2 and machines[1].running("rank"))
    assert [each.status().ready for each in keepers] == [False, False]
    machines[1].unset("hold-load")
    assert [shard.key.rank for each in keepers for shard in each.ready().status().shards] == [0, 1, 2, 3]
    assert machines[1].launch("--node-rank=1").weights() == b"base"

    def all_run_again(times):
        eventually(lambda: [len(each.records("daemon")) for each in machines] == [times, times])
        assert all(each.ready() for each in keepers)

    for times, victim in enumerate(machines, 2):
        os.kill(victim.running("rank")[0], signal.SIGKILL)
        all_run_again(times)
    for rank in (0, 1):
        keepers[rank].stop(signal.SIGKILL)
        keepers[rank] = node(machines[rank], rank, address)
        all_run_again(4 + rank)


def test_a_node_with_other_weights_cannot_join(make):
    first, second, address = make("a"), make("b"), free_address()
    write_model(second.model, b"tune")
    leader = node(first, 0, address)
    assert_one_line_failure(node(second, 1, address).finished(), "NodesDiffer", "other weights")
    assert first.records("daemon") == []

    write_model(first.model, b"tune")  # while it waits
    follower = node(second, 1, address)
    eventually(lambda: follower.process.poll() or leader.status().ready)
    if follower.process.poll():  # as a kubelet would
        node(second, 1, address)
    assert first.launch().weights() == b"tune"
