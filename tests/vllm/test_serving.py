"""The main job: `serve --engine vllm`, with `run` and `launch`."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.models import edit_json
from tests.support.processes import cli, eventually
from tests.vllm.checkpoints import CASES, make_awkward, write_tensors
from tests.vllm.servers import EAGER, ON_GPU, SMALL, await_end
from weightcache.protocol.status import Stage, stage_seconds

# A plugin that stands in for a GPU with no room, once.
FULL = """
import os

def register():
    if os.path.exists({flag!r}):
        os.unlink({flag!r})
        raise RuntimeError("CUDA out of memory")
"""


def kill_in_place(server, name):
    """Returns once the next engine has begun."""
    os.kill(server.pid_of(name), signal.SIGKILL)
    server.until(lambda: ("forking another" if name == "APIServer" else "The core has died") in server.log)


def assert_nothing_outlives(server):
    tree = server.tree()
    server.process.kill()
    await_end(tree)


def assert_old_weights_outlast_a_build_that_fails_and_give_way_to_one_that_lacks_room(site, keeper, model):
    site.add_plugin("full", FULL.format(flag=str(flag := site.folder / "full")))
    eventually(lambda: len(keeper.status().shards) == 1 and not keeper.status().leases)
    (old,), config = keeper.status().shards, (model / "config.json").read_text()
    reload = ["reload", "--socket-dir", keeper.folder.path]

    edit_json(model / "config.json", model_type="unknown", architectures=["Unknown"])
    assert "cannot reload" in cli(*reload).stderr
    (model / "config.json").write_text(config)
    assert cli(*reload).returncode == 0
    assert [each.key for each in keeper.status().shards] == [old.key]

    edit_json(model / "config.json", model_type="unknown", architectures=["Unknown"])
    flag.touch()
    assert "cannot reload" in cli(*reload).stderr
    assert (keeper.log.count("do not fit beside them"), keeper.status().shards[:]) == (1, [])


@pytest.mark.parametrize(
    "case",
    ["bf16-dense", *(pytest.param(at, marks=pytest.mark.gpu) for at in ["fp8-online-dense", "awq-experts"])],
)
def test_the_tokens_of_a_disk_load_outlast_the_engine_and_the_keeper(site, tmp_path, case):
    arguments = [*CASES[case].make(tmp_path), *(SMALL if ON_GPU else EAGER)]
    keeper = site.keeper(tmp_path, arguments).ready()
    expected = site.from_disk(tmp_path, arguments)
    (tmp_path / "model.safetensors").unlink()  # so that nothing can read it again

    server = site.server(tmp_path, arguments, ["run"])
    assert server.answer() == expected
    kill_in_place(server, "EngineCore")
    assert server.answer() == expected
    assert keeper.hits() == {"hit": 2, "restart": 1}

    keeper.kill()
    assert server.answer() == expected
    keeper = site.keeper(tmp_path, arguments).ready()
    assert Stage.LOADING not in stage_seconds(keeper.status())
    kill_in_place(server, "APIServer")
    assert server.answer() == expected
    assert keeper.hits() == {"hit": 1, "restart": 1}

    assert_nothing_outlives(server)
    eventually(lambda: keeper.status().leases == 0)


def test_launch_attaches_to_a_copy_misses_other_weights_and_follows_its_own(site, tmp_path):
    """This model derives numbers from its weights as it loads them, and those must reach the engine too."""
    arguments = [*make_awkward(model := tmp_path / "model", "InAnAttribute"), *EAGER]
    keeper = site.keeper(model, arguments, "--dtype=float16", engine="vllm-plugin").ready()
    assert keeper.status().config.engine == "vllm"

    # It leaves out the dtype, and gets the cache's.
    copy = shutil.copytree(model, tmp_path / "copy")
    server = site.server(copy, arguments, ["launch", "--plugin"])
    first = server.answer()
    assert keeper.hits() == {"hit": 1}
    assert "dtype=torch.float16" in server.log
    # Only a fork, which imports nothing again, has the addresses that the kernel gave its parent.
    core, api = (Path(f"/proc/{server.pid_of(name)}/auxv") for name in ("EngineCore", "APIServer"))
    assert core.read_bytes() == api.read_bytes()
    assert_nothing_outlives(server)

    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] *= 2
    write_tensors(copy / "model.safetensors", tensors)
    assert "holds other weights: model: wanted" in site.server(copy, arguments, ["launch"]).failure()
    # A fallback takes no flags from the cache of another model.
    server = site.server(copy, [*arguments, "--dtype=float16"], ["launch", "--fallback"])
    second = server.answer()
    assert second != first
    assert keeper.hits() == {"hit": 1, "miss": 2, "fallback": 1}
    # This stands in for a forked core, which holds the port only until it has died.
    with socket.create_server(("127.0.0.2", int(server.address.rpartition(":")[2]))):
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert "is used by process" not in server.log

    verify = ["verify", "--socket-dir", keeper.folder.path]
    assert ((done := cli(*verify)).returncode, "match their digests" in done.stdout) == (0, True)
    write_tensors(model / "model.safetensors", tensors)
    assert "a digest differs\n  the checkpoint has other bytes" in cli(*verify).stdout
    server = site.server(model, arguments, ["launch"])
    assert (server.answer(), keeper.hits()["hit"]) == (second, 2)
    server.kill()
    assert_old_weights_outlast_a_build_that_fails_and_give_way_to_one_that_lacks_room(site, keeper, model)


def test_an_argument_that_vllm_does_not_know_is_named(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    last = site.keeper(tmp_path, ["--no-such-flag"]).failure().splitlines()[-1]
    assert last.startswith("weightcache: BuilderFailed: vLLM exited with status 2: ")
    assert "unrecognized arguments: --no-such-flag" in last


def test_a_core_ends_with_its_server_even_with_no_launcher(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    site.env["WEIGHTCACHE_TIMEOUT"] = "0"
    fallback = ["--load-format=weightcache", '--model-loader-extra-config={"fallback": true}']
    server = site.server(tmp_path, [*EAGER, *fallback])
    server.answer()
    assert "from disk: no keeper answers" in server.log
    assert_nothing_outlives(server)
