"""`weightcache run` as a parent: scripts, preloading, restarts, signals and process trees."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import assert_one_line_failure, children_of, cli, eventually, exists, is_running
from tests.support.runners import write_script

STAYING = "report('up', parent=os.getppid()); stay()"
# One child in the engine's group, and a daemon that has left both its session and its parent.
WITH_TREE = """
    child = subprocess.Popen(["sleep", "600"]).pid
    daemon = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
    while os.getsid(daemon) != daemon:
        time.sleep(0.01)
    report("up", tree=[child, daemon], parent=os.getppid())
    stay()
"""
# Stands in for NVIDIA's driver, which answers CUDA_ERROR_NOT_INITIALIZED until cuInit.
STAND_IN_DRIVER = """
    static int status = 3;
    int cuInit(unsigned flags) { return status = 0; }
    int cuDeviceGetCount(int *count) { return status; }
"""


@pytest.fixture
def module(tmp_path):
    return lambda name, code: write_script(tmp_path / "app" / f"{name}.py", code)


class TestScripts:
    @pytest.mark.parametrize("target", [["app/engine.py"], ["-m", "app.engine"], ["app"]])
    def test_it_sees_what_python_would_show_it(self, run, module, tmp_path, target):
        code = """
            report(
                "up", name=__name__, file=__file__, arguments=sys.argv, path=sys.path[0],
                package=__package__, kinds=[type(each).__name__ for each in (__builtins__, __loader__)],
                is_main=sys.modules["__main__"].__dict__ is globals(),
                environment=dict(os.environ),
                handlers=[str(signal.getsignal(each)) for each in range(1, 32)],
                blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
                wakeup=signal.set_wakeup_fd(-1),
            )
        """
        module("__main__", code)
        words = [*target, "--standby", "--", "a b", ""]
        (found,) = run(code, words=words).reports("up")
        plain = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=dict(os.environ))
        assert found == json.loads(plain.removeprefix(b"REPORT ")) | {"pid": found["pid"]}

    def test_its_threads_and_exit_hooks_finish(self, run):
        runner = run("""
            import atexit, threading
            atexit.register(print, "hook")
            threading.Timer(0.2, print, ["thread"]).start()
        """)
        assert runner.status() == 0
        assert runner.log().split() == ["thread", "hook"]

    def test_its_module_lasts_until_python_exits(self, run, tmp_path):
        runner = run("""
            import pickle, threading
            class Thing: ...
            file = open("left open", "wb")
            threading.Timer(0.2, lambda: file.write(pickle.dumps(Thing()))).start()
        """)
        assert runner.status() == 0
        assert b"Thing" in (tmp_path / "left open").read_bytes()

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_it_can_use_multiprocessing(self, run, method):
        runner = run(f"""
            import multiprocessing
            def double(number):
                return 2 * number
            if __name__ == "__main__":
                with multiprocessing.get_context({method!r}).Pool(1) as pool:
                    report("up", answer=pool.apply(double, [21]))
        """)
        assert runner.reports("up")[0]["answer"] == 42
        assert runner.status() == 0

    @pytest.mark.parametrize(
        ("words", "text"),
        [
            ([], "nothing to run"),
            (["--", "-m"], "nothing to run"),
            (["--", "absent.py"], "no Python script 'absent.py'"),
            (["--", sys.executable, "engine.py"], "no `python` before them"),
            (["--", "-m", "absent.engine"], "no module 'absent.engine'"),
            (["--standby", "--restart=never", "--", __file__], "would never get its turn"),
            (["--preload=json,absent", "--", __file__], "cannot preload 'absent' (ModuleNotFoundError"),
        ],
    )
    def test_bad_input_fails_in_one_line(self, words, text):
        assert_one_line_failure(cli("run", *words), "InvalidSettings", text)


class TestPreloading:
    def test_a_module_is_imported_once_for_all_engines(self, run, module):
        module("heavy", "report('imported'); print('buffered')")
        code = "import heavy; report('up'); sys.exit(3)"
        runner = run(code, "--max-crashes=3", preload="heavy", env={"PYTHONUNBUFFERED": ""})
        assert runner.status() == 3
        assert len(set(runner.pids("up"))) == 3
        assert runner.pids("imported") == [runner.process.pid]
        assert runner.log().count("buffered") == 1

    def test_a_variable_that_is_set_after_it_was_read_is_named(self, run, module):
        module("heavy", "PLACES = os.environ.get('LATE'), os.getenv('SAME')")
        code = "os.environ.update(SAME='1', UNREAD='1'); os.environ.setdefault('LATE', '1'); import heavy"
        runner = run(code, preload="heavy", env={"SAME": "1"})
        assert runner.status() == 0
        (warning,) = (line for line in runner.log().splitlines() if "The engine sets" in line)
        assert "'LATE'" in warning

    def test_by_default_torch_and_transformers_are_and_each_engine_draws_other_numbers(self, run):
        code = """
            preloaded = {"torch", "transformers.modeling_utils", "numpy.random"} <= set(sys.modules)
            import numpy, random, torch
            draws = [torch.rand(4).tolist(), numpy.random.rand(), random.random()]
            report("up", preloaded=preloaded, draws=draws)
        """
        first, second = run(code, "--restart=always", "--max-crashes=2", preload=None).reports("up", 2)
        assert first["preloaded"]
        assert [a != b for a, b in zip(first["draws"], second["draws"], strict=True)] == [True] * 3

    def test_the_module_that_initialises_a_stand_in_driver_is_named(self, module, tmp_path):
        driver = tmp_path / "libcuda.so.1"
        build = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{driver.name}", "-o", driver]
        subprocess.run(build, input=STAND_IN_DRIVER, text=True, check=True)
        module("loads", f"import ctypes; driver = ctypes.CDLL({str(driver)!r})")
        module("initialises", "import loads; loads.driver.cuInit(0)")
        done = cli("run", "--preload=loads,initialises,json", "--", module("engine", ""))
        assert_one_line_failure(done, "CudaInitialised", "importing 'initialises' initialised CUDA")

    @pytest.mark.gpu
    def test_the_module_that_initialises_the_real_driver_is_named(self, module):
        module("asks", "import torch; assert torch.cuda.is_available()")
        module("allocates", "import torch; torch.ones(1, device='cuda')")
        done = cli("run", "--preload=asks,allocates", "--", module("engine", ""))
        assert_one_line_failure(done, "CudaInitialised", "importing 'allocates' initialised CUDA")

    def test_its_temporary_folder_goes_with_the_runner_and_not_with_an_engine(self, run, module):
        module("scratch", "import tempfile; folder = tempfile.TemporaryDirectory()")
        code = "from scratch import folder; os.listdir(folder.name); report('up', folder=folder.name)"
        runner = run(code, "--restart=always", "--max-crashes=2", preload="scratch")
        assert runner.status() == 0
        assert not os.path.exists(runner.reports("up", 2)[1]["folder"])

    def test_a_thread_that_engines_will_lack_is_named(self, run, module):
        module("threaded", "import threading; threading.Thread(target=stay, name='x', daemon=True).start()")
        runner = run("", preload="threaded")
        assert runner.status() == 0
        assert "Importing 'threaded' started the thread 'x'" in runner.log()

    def test_sigterm_ends_it(self, run, module):
        module("slow", "report('importing'); stay()")
        runner = run("", preload="slow")
        runner.reports("importing")
        assert runner.stop() == 128 + signal.SIGTERM


class TestEnds:
    @pytest.mark.parametrize(
        ("code", "flags", "status", "runs"),
        [
            ("pass", [], 0, 1),
            ("sys.exit(7)", [], 7, 5),
            ("sys.exit(7)", ["--restart=never"], 7, 1),
            ("pass", ["--restart=always", "--max-crashes=2"], 0, 2),
            ("os.kill(os.getpid(), 9)", ["--max-crashes=3"], 137, 3),
        ],
    )
    def test_status_and_restarts(self, run, code, flags, status, runs):
        runner = run(f"report('up'); {code}", *flags)
        assert (runner.status(), len(runner.reports("up"))) == (status, runs)
        assert ("giving up" in runner.log()) == (runs > 1)

    def test_an_exception_is_shown_with_its_traceback(self, run):
        runner = run("raise weightcache.CacheMissError('other weights')", "--restart=never")
        assert runner.status() == 1
        assert "engine.py" in runner.log()
        assert "CacheMissError: other weights" in runner.log()

    def test_a_long_run_clears_the_count_of_crashes(self, run, module):
        module("brief", "from weightcache_daemon.process import runner; runner.LONG_RUN_SECONDS = 0")
        runner = run("report('up'); sys.exit(1)", "--max-crashes=2", preload="brief")
        assert len(runner.reports("up", 4)) >= 4

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_a_stop_signal_lets_the_engine_finish_for_good(self, run, number):
        runner = run(f"signal.signal({int(number)}, lambda *_: sys.exit(9)); {STAYING}", "--restart=always")
        runner.reports("up")
        assert (runner.stop(number), len(runner.reports("up"))) == (9, 1)

    @pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2])
    def test_other_signals_are_only_passed_on(self, run, number):
        runner = run(f"signal.signal({int(number)}, lambda *_: report('signal')); {STAYING}")
        (engine,) = runner.pids("up")
        runner.process.send_signal(number)
        assert runner.pids("signal") == [engine]
        os.kill(engine, signal.SIGKILL)
        assert runner.pids("up", 2)[1] != engine


class TestTrees:
    @pytest.mark.parametrize("victim", ["pid", "parent"])
    def test_nothing_is_left_of_an_engine_when_the_next_starts(self, run, victim):
        runner = run(WITH_TREE)
        (first,) = runner.reports("up")
        assert all(map(is_running, first["tree"]))
        os.kill(first[victim], signal.SIGKILL)
        runner.reports("up", 2)
        assert not any(map(exists, [first["pid"], *first["tree"]]))

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
    def test_nothing_outlives_the_runner(self, run, number):
        runner = run(WITH_TREE)
        (engine,) = runner.reports("up")
        runner.stop(number)
        eventually(lambda: not any(map(is_running, [engine["pid"], engine["parent"], *engine["tree"]])))

    def test_the_engines_children_end_when_it_is_killed_with_its_runner_and_its_guard(self, run):
        runner = run("""
            report("up", child=subprocess.Popen(["sleep", "600"]).pid, parent=os.getppid())
            stay()
        """)
        (engine,) = runner.reports("up")
        for pid in (runner.process.pid, engine["parent"]):
            os.kill(pid, signal.SIGSTOP)  # so that none sees another go
        os.kill(engine["pid"], signal.SIGKILL)
        eventually(lambda: not is_running(engine["pid"]))
        assert is_running(engine["child"])
        os.kill(engine["parent"], signal.SIGKILL)
        runner.stop(signal.SIGKILL)
        eventually(lambda: not is_running(engine["child"]))

    def test_shared_memory_goes_with_a_killed_engine(self, run):
        runner = run("""
            from multiprocessing.shared_memory import SharedMemory
            memory = SharedMemory(create=True, size=8)
            report("up", path=f"/dev/shm/{memory.name}")
            stay()
        """)
        (first,) = runner.reports("up")
        assert os.path.exists(first["path"])
        os.kill(first["pid"], signal.SIGKILL)
        runner.reports("up", 2)
        assert not os.path.exists(first["path"])

    def test_orphans_are_reaped(self, run):
        runner = run(WITH_TREE)
        (engine,) = runner.reports("up")
        os.kill(daemon := engine["tree"][1], signal.SIGKILL)
        eventually(lambda: not exists(daemon))
        assert runner.pids("up") == [engine["pid"]]

    def test_it_can_be_pid_one(self, run, as_root):
        outer = run(STAYING, prefix=["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"])
        outer.reports("up")
        (runner,) = children_of(outer.process.pid)
        (guard,) = children_of(runner)
        os.kill(children_of(guard)[0], signal.SIGKILL)
        outer.reports("up", 2)
        os.kill(runner, signal.SIGTERM)
        assert outer.status() == 128 + signal.SIGTERM
