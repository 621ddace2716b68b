from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage
from weightcache_daemon.keeper.stages import NEXT
from weightcache_daemon.keeper.state import State


def test_the_table_has_every_stage_that_a_keeper_can_be_in():
    assert set(Stage) - NEXT.keys() == {Stage.WAKING}
    assert set().union(*NEXT.values()) == NEXT.keys() - {Stage.STARTING}


def test_a_load_that_ends_during_a_drain_does_not_make_the_keeper_ready():
    state = State(["model"])
    for stage in (Stage.LOADING, Stage.DRAINING, Stage.TUNING):
        state.enter(stage)
    state.end_load(["model"])
    assert (f"{state.stage}", state.ready) == ("Draining", False)
    state.fail(pb.Failure(reason="Error"))
    state.enter(Stage.DRAINING)
    assert state.stage == "Failed"
