"""A user's warm-up function, and what the keeper says meanwhile."""

import json
import shutil
import signal

import grpc
import pytest

import weightcache
from tests.support.models import same_tensors
from tests.support.processes import assert_one_line_failure, eventually, free_address, http_get, is_running
from tests.support.transports import every_transport
from tests.support.tuning import FUNCTIONS, calls, last_line, save_layers, verdicts, warm_up
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHECK_HEALTH

UNTUNED = "--autotune", "off"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("WARM_UP_FOLDER", str(tmp_path))
    return save_layers(tmp_path / "model.safetensors", (16, 8))


@every_transport
def test_no_engine_gets_the_weights_until_the_last_stage_ends(
    serve, engine, file, tmp_path, cache_dir, transport
):
    web = free_address()
    keeper = serve(
        file, *warm_up("wait"), *UNTUNED, "--max-tokens", 7, "--http-address", web, transport=transport
    )
    early = engine().begin("weightcache.attach(timeout=120); os.environ['TRITON_CACHE_DIR']")

    def serving():
        with grpc.insecure_channel(f"unix:{keeper.folder}/keeper.sock") as channel:
            names = ["WeightsLoaded", "Autotuned", "WorkspaceReleased", "readiness"]
            replies = [CHECK_HEALTH.on(channel)(pb.HealthCheckRequest(service=name)) for name in names]
        return [reply.status == reply.SERVING for reply in replies]

    (call,) = eventually(lambda: calls(tmp_path))
    assert verdicts(keeper.status()) == {
        "WeightsLoaded": (True, "Loaded"),
        **dict.fromkeys(["Autotuned", "WorkspaceReleased", "Ready"], (False, "Warming")),
    }
    assert serving() == [True, False, False, False]
    code, body = http_get(web, "/health")
    assert (code, json.loads(body)["stage"]) == (503, "Warming")
    assert keeper.command("status").returncode == 1
    with pytest.raises(weightcache.UnavailableError, match="still in stage Warming"):
        weightcache.attach(keeper.folder, timeout=0.2)

    (tmp_path / "go").touch()
    assert early.result() == call["triton"]
    assert call["triton"].startswith(f"{cache_dir}/compiled/")
    assert call["max_tokens"] == 7
    assert serving() == [True, False, True, True]
    code, body = http_get(web, "/health")
    assert code == 200
    assert list(json.loads(body)["stage_seconds"])[-3:] == ["Filling", "Warming", "Releasing"]
    assert len(keeper.children()) == (transport == "ipc")
    assert keeper.stop().returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            warm_up("fail"),
            "WarmUpFailed: {}:fail failed on model rank 0: it raised ValueError: the output is not",
        ),
        (warm_up("fail_later"), "it raised ValueError"),
        (warm_up("never_start"), "it is a generator"),
        (warm_up("absent"), "has no function 'absent'"),
        (
            (*warm_up("wait"), "--warmup-timeout", 0.5),
            "WarmUpTimedOut: {}:wait failed on model rank 0: it did not",
        ),
    ],
    ids=["raises", "async", "generator", "absent", "hangs"],
)
def test_a_function_that_fails_stops_the_keeper(serve, file, flags, words):
    assert words.format(FUNCTIONS) in last_line(serve(file, *flags).finished())


@every_transport
def test_a_function_that_writes_to_the_weights_stops_it_too(serve, file, transport):
    done = serve(file, *warm_up("write"), *UNTUNED, transport=transport).finished()
    assert last_line(done).startswith("weightcache: WarmUpFailed: ")
    assert "Ready" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--warmup", "/absent.py:warm"], "names no file"),
        (["--warmup", "warm"], "takes MODULE:FUNCTION"),
        (["--max-tokens", "0"], "from 1 to"),
        (["--warmup-timeout", "0"], "more than 0"),
        (["--seed-from", "127.0.0.1:1"], "set WEIGHTCACHE_TLS_PEM"),
        (["--cache-dir", "/dev/null/caches"], "as the cache folder"),
        (["--cache-dir", "off"], "pass --autotune off"),
        (["--http-address", "7481"], "give HOST:PORT"),
    ],
)
def test_bad_settings_are_refused_before_the_load(serve, file, flags, words):
    done = serve(file, *flags).finished()
    assert_one_line_failure(done, "InvalidSettings", words)
    assert "Loading" not in done.stdout


def test_a_restart_warms_up_again_only_for_a_changed_function(serve, file, tmp_path):
    function = shutil.copy(FUNCTIONS, tmp_path / "mine.py")
    flags = "--warmup", f"{function}:record"
    keeper = serve(file, *flags).ready()
    survivor, conditions = weightcache.attach(keeper.folder), verdicts(keeper.status())
    for expected_calls in (1, 2):
        keeper.stop(signal.SIGKILL)
        keeper = serve(file, *flags).ready()
        assert keeper.status().shards[0].key == survivor.manifest.key
        assert (len(calls(tmp_path)), verdicts(keeper.status())) == (expected_calls, conditions)
        function.write_text(function.read_text() + "\n")
    assert same_tensors(weightcache.attach(keeper.folder).tensors, survivor.tensors)


def test_a_functions_children_go_with_a_killed_keeper(serve, file, tmp_path):
    keeper = serve(file, *warm_up("wait_for_a_child"))
    (call,) = eventually(lambda: calls(tmp_path))
    keeper.process.kill()
    eventually(lambda: not is_running(call["pid"]), 60)


@every_transport
def test_a_reload_runs_a_changed_function_and_stops_serving_if_it_fails(serve, file, tmp_path, transport):
    function = tmp_path / "mine.py"
    function.write_text("def warm(request): pass")
    keeper = serve(file, "--warmup", f"{function}:warm", *UNTUNED, transport=transport).ready()
    key = keeper.status().shards[0].key
    function.write_text(f"def warm(request): open('{tmp_path}/ran', 'w')")
    assert keeper.command("reload").returncode == 0
    assert (tmp_path / "ran").exists()
    assert (keeper.status().shards[0].key, keeper.status().ready) == (key, True)
    function.write_text("def warm(request): raise KeyError")
    assert "WarmUpFailed" in keeper.command("reload").stderr
    assert not keeper.status().ready
