"""How a keeper starts an engine's own daemon, and what it reports of that."""

import pytest

from tests.support.native import verdict
from tests.support.processes import (
    assert_one_line_failure,
)
from tests.support.stand_in_engines.layout import WITHOUT_DESCRIPTORS


@pytest.mark.parametrize(("flags", "reason"), [([], "LeftToEngine"), (["--autotune=off"], "Disabled")])
def test_the_conditions_say_what_the_daemon_leaves_undone(machine, flags, reason):
    keeper = machine.serve(*flags).ready()
    assert verdict(keeper, "Autotuned") == (False, reason)
    assert verdict(keeper, "WorkspaceReleased") == (False, "LeftToEngine")


def test_it_cannot_be_required_to_tune(machine):
    done = machine.serve("--autotune=required").finished()
    assert_one_line_failure(done, "LeftToEngine", "autotuning is required")


def test_a_version_with_no_descriptors_gets_ipc(make):
    machine = make(version=WITHOUT_DESCRIPTORS)
    assert_one_line_failure(machine.serve("--transport=vmm").finished(), "InvalidSettings", "no descriptor")
    assert machine.serve().ready().status().config.transport == "ipc"
    assert not any("vmm" in word for word in machine.records("daemon")[0]["words"])


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--engine-arg=--enable-eplb"], "does not support --enable-eplb"),
        (["--engine-arg=--weight_cache_mode=client"], "the keeper chooses --weight-cache-mode"),
        (["--engine-arg=--tp=4"], "need 4 GPUs on this node, and it has 2"),
        (["--engine-arg=--tp=many"], "takes a number"),
        (["--dtype=bfloat16", "--engine-arg=--dtype=half"], "--dtype is bfloat16, and --engine-arg"),
        (["--tensor-parallel=2", "--engine-arg=--tp=1"], "--tensor-parallel is 2, and --engine-arg"),
        (["--trust-remote-code", "--engine-arg=--no-trust-remote-code"], "drop one of them"),
        (["--device=cpu"], "needs a GPU"),
        (["--component=draft=/x"], "takes no --component"),
        (["--nodes=2"], "needs --leader"),
        (["--engine-arg=--dp=2"], "use --attn-dp-size or replicas"),
        (["--engine-arg=--speculative-algorithm=EAGLE"], "holds no draft model"),
    ],
)
def test_what_a_daemon_cannot_serve_is_refused_before_it_starts(machine, flags, text):
    assert_one_line_failure(machine.serve(*flags).finished(), "InvalidSettings", text)
    assert machine.records("daemon") == []


def test_a_daemon_that_cannot_load_gives_its_own_reason(machine):
    machine.set("fail-load", "CUDA out of memory on rank 0")
    assert_one_line_failure(
        machine.serve().finished(), "OutOfMemory", "RuntimeError: CUDA out of memory on rank 0"
    )
    machine.set("hold-load")
    assert_one_line_failure(
        machine.serve("--warmup-timeout=1").finished(), "DaemonFailed", "was not ready in 1 s"
    )
    assert machine.running("rank") == []
