"""`weightcache supervise`, with real keepers and engines."""

import os
import shutil
import signal
import textwrap
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import pytest

import weightcache
from tests.support.processes import assert_one_line_failure, children_of, cli, eventually, exists, is_running
from tests.support.supervisors import Supervisor
from tests.support.transports import IPC, descriptor_transports, every_transport
from weightcache.client.restarts import next_delay

ATTACHED = """
    import weightcache
    cache = weightcache.attach(timeout=300)
    def facts():
        return {"generation": cache.manifest.key.generation, "scalar": cache.tensors["scalar"].item()}
"""
# Its runs end with the statuses given, in order. The run after those stays up.
EXITING = """
    runs = open(sys.argv[1]).read().count("\\n")
    for status in {}[runs:]:
        report()
        os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
"""


@pytest.fixture
def supervise(socket_dir, tmp_path, assorted_file):
    with ExitStack() as stack:

        def start(*flags, serve=(assorted_file,), transport="memfd", engine=None, **options):
            serve = [f"--transport={transport}", *serve]
            engine = engine and textwrap.dedent(engine)
            return stack.enter_context(
                Supervisor(serve, socket_dir, tmp_path, *flags, engine=engine, **options)
            )

        yield start


def kill_keeper(supervisor, number=signal.SIGKILL):
    os.kill(keeper := supervisor.keeper(), number)
    eventually(lambda: keeper not in supervisor.children())


class TestKeeper:
    @descriptor_transports
    def test_killed_under_an_engine_it_takes_the_weights_back(self, supervise, transport):
        supervisor = supervise(engine=ATTACHED, transport=transport)
        (before,) = supervisor.reports(1)
        kill_keeper(supervisor)
        status = supervisor.ready().status()
        assert [each.stage for each in status.stage_times] == ["Starting", "Verifying"]
        assert (status.leases, status.shards[0].key.generation) == (1, before["generation"])
        assert supervisor.ask_engine() == before

    @pytest.mark.parametrize("transport", [IPC])
    def test_killed_with_ipc_it_loads_again_for_a_new_engine(self, supervise, transport):
        supervisor = supervise(engine=ATTACHED, transport=transport, env={"WEIGHTCACHE_ON_LOSS": "exit"})
        supervisor.reports(1)
        kill_keeper(supervisor)
        before, after = supervisor.reports(2)
        assert after["generation"] != before["generation"]
        assert after["scalar"] == 2.5

    @every_transport
    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
    def test_it_starts_again_however_it_ends(self, supervise, transport, number):
        supervisor = supervise("--restart=never", transport=transport).ready()
        builders = children_of(supervisor.keeper())
        kill_keeper(supervisor, number)
        assert weightcache.attach(supervisor.ready().folder).tensors["scalar"] == 2.5
        assert not any(map(exists, builders))

    def test_it_is_tried_until_its_model_appears(self, supervise, assorted_file, tmp_path):
        supervisor = supervise(serve=[tmp_path / "late.safetensors"])
        eventually(lambda: "exited with status 1; starting it again in 0.5 s" in supervisor.log())
        assert "weightcache: ModelNotFound: " in supervisor.log()
        shutil.copy(assorted_file, tmp_path / "late.safetensors")
        assert supervisor.ready().stop().returncode == 0


def test_the_delay_doubles_up_to_a_limit_and_a_long_run_clears_it():
    runs = [1] * 8 + [60, 1]
    assert list(accumulate(runs, next_delay, initial=0))[1:] == [0.25, 0.5, 1, 2, 4, 8, 10, 10, 0, 0.25]


class TestEngine:
    @every_transport
    def test_killed_it_finds_the_same_weights(self, supervise, transport):
        supervisor = supervise(engine=ATTACHED, transport=transport)
        (before,) = supervisor.reports(1)
        keeper = supervisor.keeper()
        os.kill(before["pid"], signal.SIGKILL)
        after = supervisor.reports(2)[1]
        assert after["pid"] != before["pid"]
        assert (after["generation"], after["scalar"]) == (before["generation"], 2.5)
        assert supervisor.keeper() == keeper
        assert supervisor.log().count("Loading ") == 1

    def test_by_default_it_always_starts_again(self, supervise):
        supervisor = supervise(engine=EXITING.format([0, 3, -9]))
        assert is_running(supervisor.reports(4)[3]["pid"])

    @pytest.mark.parametrize(
        ("policy", "statuses", "expected"),
        [("on-failure", [3, -9, 0], 0), ("never", [0], 0), ("never", [3], 3)],
    )
    def test_ended_for_good_it_gives_its_status(self, supervise, policy, statuses, expected):
        supervisor = supervise("--restart", policy, engine=EXITING.format(statuses))
        assert supervisor.finished().returncode == expected
        assert len(supervisor.reports()) == len(statuses)

    def test_ended_for_good_it_has_the_keeper_stopped_cleanly(self, supervise, socket_dir):
        supervisor = supervise("--restart=never", engine="pass").ready()
        keeper = supervisor.keeper()
        os.kill(supervisor.reports(1)[0]["pid"], signal.SIGKILL)
        assert (supervisor.finished().returncode, len(supervisor.reports())) == (137, 1)
        assert not exists(keeper)
        assert list(socket_dir.glob("*.sock")) == []

    def test_it_gets_the_environment_and_its_arguments_untouched(self, supervise, tmp_path, monkeypatch):
        monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
        words = ["--", "--serve=x", "--restart", "$HOME; *", ""]
        script = 'printf "%s\\n" "$MARK" "${GRPC_VERBOSITY-unset}" "$@" > "$0"'
        command = ["sh", "-c", script, tmp_path / "seen", *words]
        assert supervise("--restart=never", command=command, env={"MARK": "m"}).finished().returncode == 0
        assert (tmp_path / "seen").read_text().splitlines() == ["m", "unset", *words]

    def test_a_program_that_goes_missing_does_not_cost_the_weights(self, supervise, tmp_path):
        (program := tmp_path / "engine").symlink_to(shutil.which("sleep"))
        supervisor = supervise(command=[program, 600]).ready()
        keeper = supervisor.keeper()
        (engine,) = set(supervisor.children()) - {keeper}
        program.unlink()
        os.kill(engine, signal.SIGKILL)
        eventually(lambda: "The engine cannot be started (No such file" in supervisor.log())
        assert supervisor.keeper() == keeper
        assert supervisor.stop().returncode == 127


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
class TestSignals:
    def test_with_no_engine_the_keeper_drains(self, supervise, assorted_file, number):
        supervisor = supervise(serve=[assorted_file, "--drain-timeout=600"]).ready()
        keeper, cache = supervisor.keeper(), weightcache.attach(supervisor.folder)
        supervisor.process.send_signal(number)
        eventually(lambda: supervisor.status().stage == "Draining")
        assert supervisor.stop(number).returncode == 0
        assert not exists(keeper)
        assert cache.tensors["scalar"] == 2.5

    def test_the_keeper_serves_until_the_engine_has_gone(self, supervise, number):
        slow = f"""
            def last_words(number, _):
                global facts
                facts = lambda: {{"signal": number}}
                signal.signal(number, lambda *_: sys.exit(7))
                report()
            signal.signal({int(number)}, last_words)
        """
        supervisor = supervise(engine=slow).ready()
        supervisor.reports(1)
        supervisor.process.send_signal(number)
        assert supervisor.reports(2)[1]["signal"] == number
        assert weightcache.attach(supervisor.folder).tensors["scalar"] == 2.5
        assert supervisor.stop(number).returncode == 7
        assert len(supervisor.reports()) == 2

    def test_an_engine_that_dies_of_it_gives_the_status(self, supervise, number):
        supervisor = supervise(engine="pass")
        supervisor.reports(1)
        assert supervisor.stop(number).returncode == 128 + number

    def test_it_ends_a_back_off(self, supervise, number):
        supervisor = supervise(command=["sh", "-c", "exit 3"])
        eventually(lambda: "again in 4 s" in supervisor.log())
        assert supervisor.stop(number).returncode == 3


class TestProcesses:
    @every_transport
    def test_an_engines_workers_go_with_it(self, supervise, transport):
        with_worker = """
            import subprocess
            code = "import time, weightcache; held = weightcache.attach(timeout=300); time.sleep(600)"
            worker = subprocess.Popen([sys.executable, "-c", code])
            facts = lambda: {"worker": worker.pid}
        """
        supervisor = supervise(engine=with_worker, transport=transport)
        eventually(lambda: supervisor.status().leases == 1, 300)
        os.kill(supervisor.reports(1)[0]["pid"], signal.SIGKILL)
        first, second = supervisor.reports(2)
        assert not exists(first["worker"])
        supervisor.stop()
        assert not exists(second["worker"])

    def test_an_orphan_is_adopted_and_reaped(self, supervise):
        orphaning = """
            import subprocess
            orphan = int(subprocess.check_output("sleep 120 >/dev/null & echo $!", shell=True))
            facts = lambda: {"orphan": orphan}
        """
        supervisor = supervise(engine=orphaning)
        (report,) = supervisor.reports(1)
        assert report["orphan"] in supervisor.children()
        os.kill(report["orphan"], signal.SIGKILL)
        eventually(lambda: not exists(report["orphan"]))
        assert supervisor.ask_engine() == report

    def test_it_can_be_pid_one(self, supervise, as_root):
        prefix = ["unshare", "--pid", "--fork", "--kill-child"]
        outer = supervise(engine="facts = lambda: {'parent': os.getppid()}", prefix=prefix).ready()
        assert outer.reports(1)[0]["parent"] == 1
        os.kill(outer.children()[0], signal.SIGTERM)
        assert outer.finished().returncode == 128 + signal.SIGTERM

    def test_it_loads_neither_torch_nor_cuda_and_no_child_outlives_its_kill(self, supervise):
        supervisor = supervise(engine="pass").ready()
        maps = Path(f"/proc/{supervisor.process.pid}/maps").read_text()
        assert "_ctypes" in maps or "libffi" in maps
        assert not any(library in maps for library in ("libtorch", "libcuda", "cuda/bindings"))
        keeper, engine = supervisor.keeper(), supervisor.reports(1)[0]["pid"]
        supervisor.stop(signal.SIGKILL)
        eventually(lambda: not (is_running(keeper) or is_running(engine)))


class TestArguments:
    def test_values_reach_serve_as_they_are(self, supervise, assorted_file, tmp_path):
        (tmp_path / "-odd.safetensors").symlink_to(assorted_file)
        flags = ["--serve", "--name", "--serve=model=a=b $c", "--serve=--", "--serve=-odd.safetensors"]
        supervisor = supervise(*flags, serve=["--engine=auto"], cwd=tmp_path)
        assert supervisor.ready().status().config.model == "a=b $c"

    @pytest.mark.parametrize(
        ("words", "text"),
        [
            ([], "required: MODEL"),
            (["--serve=m", "--serve=--typo"], "unrecognized arguments: --typo"),
            (["--serve=m", "--serve=--linger=-1"], "argument --linger: invalid"),
            (["--serve=m", "--serve=--help"], "unrecognized arguments: --help"),
            (["--serve=m", "--", "/no/such/engine"], "cannot start '/no/such/engine': No such file"),
            (["--serve=m", "--", "/dev/null"], "cannot start '/dev/null': Permission denied"),
            (["--serve=m", "--", "echo hello"], "no shell reads them"),
        ],
    )
    def test_bad_ones_start_nothing(self, socket_dir, words, text):
        done = cli("supervise", f"--serve=--socket-dir={socket_dir}", *words)
        assert_one_line_failure(done, "InvalidSettings", text)
        assert list(socket_dir.iterdir()) == []

    @pytest.mark.parametrize(
        ("words", "text"),
        [([], "no socket folder is set"), (["--serve=--socket-dir=~no-such-user/s"], "whole path")],
    )
    def test_without_a_usable_socket_folder_it_starts_nothing(self, tmp_path, words, text):
        done = cli("supervise", "--serve=m", *words, "--", "touch", tmp_path / "started")
        assert_one_line_failure(done, "InvalidSettings", text)
        assert not (tmp_path / "started").exists()

    @pytest.mark.parametrize("word", ["--restart=sometimes", "engine", "--serv=x", "--serve"])
    def test_its_own_bad_ones_show_the_usage(self, word):
        done = cli("supervise", "--serve=m", word)
        assert done.returncode == 2
        assert done.stderr.startswith("usage: weightcache")
