"""`weightcache serve` and `weightcache status` on a plain machine."""

import fcntl
import json
import os
import pty
import re
import shlex
import shutil
import signal
import socket
import stat
import struct
import subprocess
import termios
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcache
from tests.support.models import edit_json, same_tensors
from tests.support.processes import CLI, assert_one_line_failure, cli, eventually
from weightcache_daemon.cli import main


@pytest.fixture
def terminal():
    """Its descriptor, and a function that returns what has been written to it."""
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    os.set_blocking(reader, False)
    yield writer, lambda: os.read(reader, 1 << 16).decode()
    os.close(writer)
    os.close(reader)


def test_status_reports_what_is_running(serve, assorted_file, assorted, socket_dir, monkeypatch):
    serve(assorted_file, "--device", "cpu", transport="auto")
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(socket_dir))
    done = cli("status", "--json", "--wait", 120)
    status = json.loads(done.stdout)
    assert done.returncode == 0
    assert (status["ready"], status["engine"], status["transport"]) == (True, "safetensors", "memfd")
    assert (status["model"], status["shards"][0]["tensors"]) == (str(assorted_file), len(assorted))
    assert status["resident_bytes"] == status["progress"]["done_bytes"] == weightcache.attach().nbytes
    assert list(status["stage_seconds"]) == ["Starting", "Loading", "Filling", "Releasing"]
    assert f"12.0MiB in {len(assorted)} tensors" in cli("status").stdout


def test_status_with_no_keeper(socket_dir):
    done = cli("status", "--socket-dir", socket_dir, "--json")
    assert_one_line_failure(done, "Unavailable", str(socket_dir / "keeper.sock"))
    assert json.loads(done.stdout)["ready"] is False


def test_a_wait_for_an_absent_keeper_says_so_once_and_only_on_a_terminal(socket_dir, terminal):
    words = ["status", f"--socket-dir={socket_dir}", "--wait=2"]
    screen, shown = terminal
    subprocess.run([*CLI, *words], stderr=screen)
    assert shown().count(f"Waiting for a keeper to start at {socket_dir}") == 1
    assert_one_line_failure(cli(*words), "Unavailable", str(socket_dir))


def test_status_gives_json_even_with_no_socket_folder():
    done = cli("status", "--json")
    assert_one_line_failure(done, "InvalidSettings", "no socket folder is set")
    assert list(json.loads(done.stdout)) == ["ready", "error"]


@pytest.mark.parametrize("command", [None, *(each.NAME for each in main.COMMANDS)])
def test_every_help_ends_with_an_example_that_parses(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")  # an example must not be wrapped
    with pytest.raises(SystemExit, match="0"):
        main.parse([*filter(None, [command]), "--help"])
    examples = re.split(r"\nexamples?:\n", capsys.readouterr().out)[1].splitlines()
    assert examples
    for example in examples:
        plain = example.strip().removeprefix("WEIGHTCACHE_SOCKET_DIR=/tmp/weightcache ")
        program, *words = shlex.split(plain)
        assert (program, words[0]) == ("weightcache", command or words[0])
        assert callable(main.parse(words).run)
        assert "/tmp/weightcache" in example or command == "plan"  # the others need a socket folder


@pytest.mark.parametrize("command", [each.NAME for each in main.COMMANDS])
def test_a_mistyped_flag_shows_the_usage_of_its_command(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main.parse([command, "--typo", "word"])
    said = capsys.readouterr().err
    assert said.startswith(f"usage: weightcache {command} ")
    assert "unrecognized arguments: --typo" in said


def test_the_version_is_the_installed_one():
    installed = [each.version for each in metadata.distributions(name="weightcache")]
    assert cli("--version").stdout == f"weightcache {[*installed, '(not installed)'][0]}\n"


def test_a_sharded_folder_is_served_as_stored(serve, tmp_path):
    for number in (1, 2):
        save_file({f"t{number}": torch.rand(9)}, tmp_path / f"part-{number:05}-of-00002.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "no-such-architecture"}')
    keeper = serve(tmp_path).ready()
    expected = {
        name: each for file in tmp_path.glob("*.safetensors") for name, each in load_file(file).items()
    }
    assert keeper.status().config.engine == "safetensors"
    assert same_tensors(weightcache.attach(keeper.folder).tensors, expected)


def test_a_terminal_gets_a_progress_bar(serve, assorted_file, terminal):
    screen, shown = terminal
    serve(assorted_file, stderr=screen).ready().stop()
    assert "Filling: 100%" in shown()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_a_pipe_gets_no_progress_bar(serve, assorted_file, socket_dir, number):
    done = serve(assorted_file).ready().stop(number)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(socket_dir.glob("*.sock")) == []


def test_during_the_build_status_exits_one_and_a_signal_leaves_no_builder(stalled_keeper):
    done = stalled_keeper.command("status", "--wait", 0.2)
    assert done.returncode == 1
    assert "Stage:     Starting" in done.stdout
    (builder,) = stalled_keeper.children()
    assert stalled_keeper.stop().returncode == 0
    assert not os.path.exists(f"/proc/{builder}")


def test_a_builder_does_not_outlive_a_killed_keeper(stalled_keeper):
    (builder,) = stalled_keeper.children()
    stalled_keeper.process.kill()
    eventually(lambda: not os.path.exists(f"/proc/{builder}/cwd"))


@pytest.mark.parametrize(("flags", "mode"), [([], 0o600), (["--any-user"], 0o666)])
def test_sockets_are_private_unless_opened_up(serve, assorted_file, socket_dir, flags, mode):
    serve(assorted_file, *flags).ready()
    assert [stat.S_IMODE(path.stat().st_mode) for path in socket_dir.glob("*.sock")] == [mode, mode]


def test_an_odd_folder_name_works(serve, assorted_file, socket_dir):
    keeper = serve(assorted_file, folder=socket_dir / "a b#c?d%41é").ready()
    assert (keeper.folder / "keeper.sock").exists()
    assert "large" in weightcache.attach(keeper.folder).tensors


class TestBadInput:
    def test_a_missing_model(self, socket_dir, tmp_path):
        record = tmp_path / "failure"
        done = cli("serve", tmp_path / "nothing", "--socket-dir", socket_dir, "--failure-file", record)
        assert_one_line_failure(done, "ModelNotFound", str(tmp_path / "nothing"))
        assert done.stdout == ""
        assert record.read_text() == done.stderr.strip()

    def test_a_port_in_use(self, serve, assorted_file):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            done = serve(assorted_file, "--status-address", address).finished()
        assert_one_line_failure(done, "InvalidSettings", f"cannot listen on {address}")

    def test_a_hub_name_with_the_hub_out_of_reach(self, serve):
        done = serve("nobody/nothing", env={"HF_HUB_OFFLINE": "1"}).finished()
        assert_one_line_failure(done, "DownloadFailed", "nobody/nothing is no local path")

    @pytest.mark.parametrize(
        ("model", "token", "reason", "words"),
        [
            ("nobody/nothing", "", "ModelNotFound", "the hub does not offer it"),
            ("nobody/nothing", "valid", "ModelNotFound", "the hub does not offer it"),
            ("team/gated", "", "ModelGated", "ask for access, and set"),
            ("team/gated", "valid", "ModelGated", "ask for access on its page"),
            ("team/gated", "expired", "TokenRefused", "refuses the token"),
        ],
    )
    def test_a_name_that_the_hub_refuses(self, serve, empty_hub, tmp_path, model, token, reason, words):
        done = serve(
            model, env={"HF_ENDPOINT": empty_hub, "HF_TOKEN": token, "HF_HOME": str(tmp_path)}
        ).finished()
        assert_one_line_failure(done, reason, words)
        assert_one_line_failure(done, reason, "hub.tokenSecret")

    @pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 96}])
    def test_weights_that_do_not_fit_their_config(self, serve, small_llama, tmp_path, change):
        folder = shutil.copytree(small_llama, tmp_path / "model")
        edit_json(folder / "config.json", **change)
        assert_one_line_failure(serve(folder).finished(), "InvalidModel", "no tensor of the right shape")

    @pytest.mark.parametrize(
        ("flags", "reason", "text"),
        [
            (["--device", "cpu", "--transport", "vmm"], "InvalidSettings", "needs --device cuda"),
            (["--device", "cuda"], "NoGPU", "no GPU can be used"),
            (["--engine", "transformers"], "InvalidModel", "needs a folder with a config.json"),
            (["--engine", "trtllm"], "InvalidSettings", "--engine takes auto, safetensors"),
            (["--engine", "vllm"], "InvalidSettings", "needs the package vllm"),
            (["--engine", "no.such:load"], "InvalidSettings", "no module on PYTHONPATH"),
            (["--dtype", "int3"], "InvalidSettings", "--dtype takes one of"),
            (["--dtype", "float16"], "InvalidSettings", "is served as stored"),
            (["--dtype", "draft=float16"], "InvalidSettings", "that no --component names"),
            (["--tensor-parallel", "0"], "InvalidSettings", "a number from 1"),
            (["--component", "../up=x"], "InvalidSettings", "takes NAME=MODEL"),
            (["--component", "model=x"], "InvalidSettings", "with a new name"),
            (["--writable", "typo*"], "InvalidSettings", "matches no tensor"),
            (["--status-address", "127.0.0.1:99999"], "InvalidSettings", "cannot listen on"),
            (["--socket-dir", "/dev/null/x"], "InvalidSettings", "choose a writable folder"),
            (["--socket-dir", ""], "InvalidSettings", "WEIGHTCACHE_SOCKET_DIR"),
        ],
    )
    def test_flags_that_cannot_work(self, serve, assorted_file, flags, reason, text):
        keeper = serve(assorted_file, *flags, transport="auto", env={"CUDA_VISIBLE_DEVICES": ""})
        assert_one_line_failure(keeper.finished(), reason, text)
