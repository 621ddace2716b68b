"""What becomes of engines when their daemon or its keeper dies or stops."""

import os
import signal

import pytest

from tests.support.native import serving, tallies
from tests.support.processes import (
    assert_one_line_failure,
    eventually,
    is_running,
)


@pytest.mark.parametrize("victim", ["rank", "daemon", "guard"])
def test_one_death_ends_every_rank_and_all_start_again(machine, victim):
    keeper = machine.serve("--tensor-parallel", 2).ready()
    engine = machine.launch()
    engine.answer()
    eventually(lambda: tallies(keeper))
    old = [*machine.running("daemon"), *machine.running("rank")]
    os.kill((keeper.children() if victim == "guard" else machine.running(victim))[-1], signal.SIGKILL)
    eventually(lambda: len(machine.records("rank")) == 4)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in old)  # nor as zombies
    keeper.ready()
    assert machine.launch().weights() == engine.weights() == b"base"


def test_a_killed_keeper_leaves_no_rank_and_its_successor_clears_the_stale_files(machine):
    keeper = machine.serve("--tensor-parallel", 2).ready()
    engine = machine.launch()
    eventually(lambda: tallies(keeper))
    keeper.stop(signal.SIGKILL)
    eventually(lambda: not machine.running("rank") and not machine.running("daemon"))
    assert len(list(machine.folder.glob("*/*.sock"))) == 2

    machine.set("hold-load")
    keeper = machine.serve("--tensor-parallel", 2)
    eventually(lambda: len(machine.running("rank")) == 2 and keeper.status().leases == 1)
    assert (keeper.status().ready, list(machine.folder.glob("*/*"))) == (False, [])
    machine.unset("hold-load")
    assert machine.launch().weights() == engine.weights() == b"base"


def test_engines_stop_in_order_and_only_until_a_second_copy_fits(machine):
    keeper = machine.serve().ready()
    first, second, third = serving(machine, keeper, 3)
    pids = machine.running("engine")
    machine.set("room", "1")
    machine.set("hold-stop")
    os.kill(machine.running("rank")[0], signal.SIGKILL)
    eventually(lambda: keeper.status().stage == "MakingRoom")
    assert len(machine.records("daemon")) == 1
    machine.unset("hold-stop")
    keeper.ready()
    assert [each["pid"] for each in machine.records("stopped")] == pids[:2]
    assert [each.finished()[0] for each in (first, second)] == [75, 75]
    assert third.weights() == b"base"


def test_a_load_that_fails_beside_an_old_engine_is_tried_without_it(machine):
    keeper = machine.serve().ready()
    (engine,) = serving(machine, keeper, 1)
    machine.set("fail-load", "CUDA out of memory")
    machine.set("hold-stop")
    os.kill(machine.running("daemon")[0], signal.SIGKILL)
    eventually(lambda: keeper.status().stage == "MakingRoom")
    machine.unset("fail-load")
    machine.unset("hold-stop")
    keeper.ready()
    assert engine.finished()[0] == 75


def test_a_load_that_fails_for_another_reason_costs_no_engine(machine):
    keeper = machine.serve().ready()
    (engine,) = serving(machine, keeper, 1)
    machine.set("fail-load", "cannot reach the hub")
    os.kill(machine.running("daemon")[0], signal.SIGKILL)
    assert_one_line_failure(keeper.finished(), "DaemonFailed", "cannot reach the hub")
    assert engine.weights() == b"base"


def test_an_engine_whose_daemon_dies_while_it_starts_is_not_left_to_read_the_disk(machine):
    machine.serve().ready()
    machine.set("hold-attach")
    engine = machine.launch()
    eventually(lambda: machine.records("engine"))
    os.kill(machine.running("rank")[0], signal.SIGKILL)
    code, said = engine.finished()
    assert (code, "its daemon went while it started" in said) == (75, True)


def test_a_drain_keeps_the_daemon_until_its_engines_have_gone(machine):
    keeper = machine.serve("--drain-timeout=600").ready()
    (engine,) = serving(machine, keeper, 1)
    keeper.process.terminate()
    eventually(lambda: keeper.status().stage == "Draining")
    (rank,) = machine.running("rank")
    engine.process.terminate()
    assert keeper.finished().returncode == 0
    assert (is_running(rank), os.listdir(machine.folder)) == (False, ["keeper.lock"])
