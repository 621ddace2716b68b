"""How a keeper starts an engine's own daemon, and what it reports of that."""

import pytest

from tests.support.native import verdict
from tests.support.processes import (
    assert_one_line_failure,
)

EAGLE = '--speculative-config={"method": "eagle", "model": "org/draft"}'


@pytest.mark.parametrize(
    ("engine", "flags", "table", "tuned", "cleaned"),
    [
        ("vllm", [], '{"_metadata": {}, "gemm": 3}', (True, "Tuned"), True),
        ("vllm", [], '{"_metadata": {}}', (False, "NothingToTune"), True),
        ("vllm", ["--autotune=off"], "{}", (False, "Disabled"), True),
        ("vllm", [f"--engine-arg={EAGLE}"], '{"gemm": 3}', (False, "LeftToEngine"), True),
        ("sglang", [], "{}", (False, "LeftToEngine"), False),
    ],
)
def test_the_conditions_say_what_the_daemon_did(make, engine, flags, table, tuned, cleaned):
    machine = make(engine)
    machine.set("tune", table)
    keeper = machine.serve(*flags).ready()
    assert (verdict(keeper, "Autotuned"), verdict(keeper, "WorkspaceReleased")[0]) == (tuned, cleaned)
    keeper.stop()
    if not tuned[0] and tuned[1] != "Disabled":
        done = machine.serve(*flags, "--autotune=required").finished()
        assert_one_line_failure(done, tuned[1], "autotuning is required")


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.34.0"), ("sglang", "0.5.23")])
def test_a_version_with_no_descriptors_gets_ipc(make, engine, version):
    machine = make(engine, **{engine: version})
    assert_one_line_failure(machine.serve("--transport=vmm").finished(), "InvalidSettings", "no descriptor")
    assert machine.serve().ready().status().config.transport == "ipc"
    assert not any("vmm" in word for word in machine.records("daemon")[0]["words"])


@pytest.mark.parametrize(
    ("engine", "flags", "text"),
    [
        ("vllm", ["--engine-arg=--enable-eplb"], "does not support --enable-eplb"),
        (
            "vllm",
            ["--engine-arg=--weight_cache_socket_dir=/x"],
            "the keeper chooses --weight-cache-socket-dir",
        ),
        ("vllm", ["--engine-arg=-tp=4"], "need 4 GPUs on this node, and it has 2"),
        ("vllm", ["--engine-arg=-tp=many"], "takes a number"),
        ("vllm", ["--dtype=bfloat16", "--engine-arg=--dtype=half"], "--dtype is bfloat16, and --engine-arg"),
        (
            "sglang",
            ["--tensor-parallel=2", "--engine-arg=--tp=1"],
            "--tensor-parallel is 2, and --engine-arg",
        ),
        ("vllm", ["--trust-remote-code", "--engine-arg=--no-trust-remote-code"], "drop one of them"),
        ("vllm", ["--device=cpu"], "needs a GPU"),
        ("vllm", ["--component=draft=/x"], "takes no --component"),
        ("vllm", ["--nodes=2"], "needs --leader"),
        ("sglang", ["--engine-arg=--dp=2"], "use --attn-dp-size or replicas"),
        ("sglang", ["--engine-arg=--speculative-algorithm=EAGLE"], "holds no draft model"),
    ],
)
def test_what_a_daemon_cannot_serve_is_refused_before_it_starts(make, engine, flags, text):
    machine = make(engine)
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


def test_seeding_is_wired_with_a_token_that_is_not_ours(vllm):
    vllm.serve("--seed-from=127.0.0.1:1", WEIGHTCACHE_SEED_TOKEN="secret").ready()
    words = vllm.records("daemon")[0]["words"]
    assert {"--seed-source-host=127.0.0.1", "--seed-source-port=7490", "--seed-listen-port=7490"} < {*words}
    assert any(word.startswith("--seed-token=") for word in words)
    assert "secret" not in "".join(words)
