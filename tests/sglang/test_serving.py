"""SGLang's official wheel serves from our keeper what it would from disk."""

import shutil
import socket
import sys

import pytest
from safetensors.torch import load_file

from tests.sglang.servers import SMALL
from tests.support.processes import eventually
from tests.vllm.checkpoints import CASES, write_tensors
from tests.vllm.servers import await_end

pytestmark = pytest.mark.timeout(1200)


def assert_other_weights_miss_or_fall_back(site, model, other, expected):
    tensors = load_file(shutil.copytree(model, other) / "model.safetensors")
    write_tensors(other / "model.safetensors", tensors | {"model.norm.weight": -tensors["model.norm.weight"]})
    missing = site.server(model, [*SMALL, "--dtype=float32"], ["launch"])
    falling_back = site.server(other, SMALL, ["launch", "--fallback"])
    assert "dtype: wanted float32, cached bfloat16" in missing.failure().replace('"', "")
    assert falling_back.answer()[0][1] != expected[0][1]
    falling_back.kill()


def assert_no_request_changes_the_weights(site, model, other, expected):
    attached = site.server(model, [*SMALL, "--admin-api-key=key"], ["launch"])
    assert attached.answer() == expected
    writes = {
        "/update_weights_from_disk": {"model_path": str(other)},
        "/weights_checker": {"action": "reset_tensors"},
    }
    for path, body in writes.items():
        with pytest.raises(AssertionError, match="cached weights are read-only"):
            attached.post(path, body, Authorization="Bearer key")
    assert attached.answer() == expected
    attached.kill()


def test_an_attached_engine_answers_as_one_from_disk_through_a_kill_of_it_and_of_its_keeper(site, tmp_path):
    model, other = tmp_path / "model", tmp_path / "other"
    CASES["bf16-dense"].make(model)
    keeper = site.keeper(model, SMALL)
    from_disk = site.server(model, SMALL)
    expected = from_disk.answer()
    from_disk.kill()
    status = keeper.ready().status()
    assert (status.config.engine, status.config.dtype) == ("sglang", "bfloat16")

    assert_other_weights_miss_or_fall_back(site, model, other, expected)
    assert_no_request_changes_the_weights(site, model, other, expected)
    assert keeper.hits() == {"hit": 1, "miss": 2, "fallback": 1}

    (model / "model.safetensors").unlink()
    server = site.server(model, SMALL, ["run"], [sys.executable, "-m", "sglang.launch_server"])
    assert server.answer() == expected

    spares = server.await_spare(2)
    (scheduler,) = server.schedulers()
    tree = [scheduler.parent(), *scheduler.parent().children(recursive=True)]
    scheduler.kill()
    await_end(tree)
    host, _, port = server.address.rpartition(":")
    socket.create_connection((host, int(port))).close()
    assert server.answer() == expected
    assert keeper.hits()["hit"] == 3
    assert server.schedulers()[0] in spares

    keeper.kill()
    assert server.answer() == expected
    successor = site.keeper(model, SMALL).ready()
    assert "Loading" not in successor.log
    eventually(lambda: successor.status().leases == 1)


def test_a_broken_plugin_loads_nothing(site, tmp_path):
    CASES["bf16-dense"].make(tmp_path)
    site.env["SGLANG_PLUGINS"] = "none"
    log = site.server(tmp_path, [*SMALL, "--load-format=weightcache"]).failure()
    assert "invalid choice: 'weightcache'" in log
