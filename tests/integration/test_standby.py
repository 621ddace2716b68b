"""`weightcache run --standby`, the socket that outlives an engine, and the streaming example."""

import ctypes
import os
import signal
import socket
import time
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.models import byte_tokenizer, save_constant
from tests.support.processes import children_of, eventually, exists, is_running
from tests.support.runners import STREAMING_ENGINE, stream, write_script
from tests.support.transports import descriptor_transports

PTRACE_SEIZE = 0x4206
WAITING = "report('warm'); weightcache.await_turn(); report('active'); stay()"
# The lock is a witness: an engine and its daemon both hold it, so the next gets it only if both have gone.
EXCLUSIVE = """
    import fcntl
    report("warm")
    weightcache.await_turn()
    lock = open("lock", "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        report("overlap")
    subprocess.run("setsid sleep 600 &", shell=True, pass_fds=[lock.fileno()])
    report("active")
    stay()
"""
# Accepts only once the file `go` exists.
ANSWERING = """
    listener = weightcache.listen("127.0.0.1", 0)
    blocks = os.get_blocking(listener.fileno())
    listener.settimeout(600)
    with weightcache.listen("127.0.0.1", 0) as again:
        report("up", port=again.getsockname()[1], blocks=[blocks, os.get_blocking(listener.fileno())])
    while not os.path.exists("go"):
        time.sleep(0.05)
    while True:
        with listener.accept()[0] as client:
            client.sendall(str(os.getpid()).encode())
"""


def kill(pid):
    os.kill(pid, signal.SIGKILL)


class TestStandby:
    @pytest.mark.parametrize("is_warm", [True, False])
    def test_two_are_never_active_at_once(self, run, is_warm):
        runner = run(EXCLUSIVE, "--standby", "--max-crashes=100")
        for count in range(1, 9):
            if is_warm:
                runner.reports("warm", count + 1)
            active = runner.pids("active", count)
            assert len(active) == count
            kill(active[-1])
        assert runner.pids("active", 9) == runner.pids("warm")[:9]
        assert runner.reports("overlap", 0) == []

    def test_a_restart_of_the_keeper_gives_it_no_turn(self, run, serve, assorted_file, socket_dir):
        keeper = serve(assorted_file).ready()
        code = f"""
            cache = weightcache.attach({str(socket_dir)!r})
            report("warm")
            weightcache.await_turn()
            report("active", scalar=cache.tensors["scalar"].item())
            stay()
        """
        runner = run(code, "--standby", preload="torch")
        first, second = runner.pids("warm", 2)
        keeper.stop(signal.SIGKILL)
        runner.found("lost the keeper", 2)
        keeper = serve(assorted_file).ready()
        eventually(lambda: keeper.status().leases == 2)
        assert runner.pids("active") == [first]
        kill(first)
        assert runner.reports("active", 2)[1] == {"event": "active", "pid": second, "scalar": 2.5}

    @pytest.mark.parametrize("mode", ["share", "copy"])
    def test_it_takes_over_only_with_the_weights_that_an_attach_would_give(self, run, serve, tmp_path, mode):
        keeper = serve(file := save_constant(tmp_path / "model/model.safetensors", 1)).ready()
        code = f"""
            weight = weightcache.attach({str(keeper.folder)!r}, mode={mode!r}).tensors["weight"]
            report("warm"); weightcache.await_turn(); report("active", value=weight[0].item()); stay()
        """
        runner = run(code, "--standby", preload="torch")
        first, second = runner.pids("warm", 2)
        kill(first)
        assert runner.pids("active", 2)[1] == second
        runner.pids("warm", 3)
        save_constant(file, 2)
        kill(second)
        assert [each["value"] for each in runner.reports("active", 3)] == [1, 1, 2]

    def test_a_script_that_never_waits_gets_none(self, run):
        runner = run("weightcache.listen('127.0.0.1', 0); report('up'); stay()", "--standby")
        runner.reports("up")
        time.sleep(1.5)
        assert len(children_of(runner.process.pid)) == 1

    def test_one_that_keeps_failing_costs_the_active_engine_nothing(self, run):
        code = f"open('only one fits', 'x'); {WAITING}"
        runner = run(code, "--standby", "--max-crashes=1")
        assert runner.found(r"standby ended with status 1; forking another in (\S+) s", 3)[:3] == [
            "0.25",
            "0.5",
            "1",
        ]
        (active,) = runner.pids("active")
        assert is_running(active)

    def test_nor_does_one_that_cannot_be_forked(self, run, tmp_path):
        code = """
            def fork(real=os.fork):
                if os.path.exists("no room"):
                    raise BlockingIOError(11, "a stand-in for a limit on processes")
                return real()
            os.fork = fork
        """
        write_script(tmp_path / "app" / "limit.py", code)
        runner = run(f"open('no room', 'w'); {WAITING}", "--standby", "--max-crashes=1", preload="limit")
        runner.found("Cannot fork", 2)
        (tmp_path / "no room").unlink()
        first, second = runner.pids("warm", 2)
        assert runner.pids("active") == [first]
        assert is_running(first)
        assert is_running(second)

    def test_once_it_has_taken_over_its_new_interpreters_are_not_refused(self, run):
        code = """
            report("warm")
            weightcache.await_turn()
            done = subprocess.run([sys.executable, "-c", "import weightcache; weightcache.await_turn()"])
            report("active", status=done.returncode)
            stay()
        """
        runner = run(code, "--standby")
        runner.reports("warm", 2)
        kill(runner.pids("active")[0])
        assert [each["status"] for each in runner.reports("active", 2)] == [0, 0]

    @pytest.mark.parametrize("victim", ["pid", "parent"])
    def test_each_keeps_its_daemons_when_the_other_dies(self, run, victim):
        code = f"""
            daemon = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
            report("up", daemon=daemon, parent=os.getppid())
            {WAITING}
        """
        runner = run(code, "--standby")
        kill(runner.reports("up", 2)[1][victim])
        first, second, third = runner.reports("up", 3)
        assert [is_running(each["daemon"]) for each in (first, second, third)] == [True, False, True]
        kill(first[victim])
        assert runner.pids("active", 2)[1] == third["pid"]
        assert [is_running(each["daemon"]) for each in (first, third)] == [False, True]

    def test_it_goes_with_no_turn_when_the_runner_stops(self, run):
        runner = run(f"signal.signal(signal.SIGTERM, lambda *_: sys.exit()); {WAITING}", "--standby")
        first, second = runner.pids("warm", 2)
        assert runner.stop() == 0
        assert runner.pids("active") == [first]
        assert not is_running(second)

    def test_its_forks_wait_too_and_a_new_interpreter_is_refused(self, run):
        code = f"""
            if not os.fork():
                weightcache.await_turn()
                report("fork", parent=os.getppid())
                os._exit(0)
            done = subprocess.run([sys.executable, "-c", "import weightcache; weightcache.await_turn()"])
            report("asked", status=done.returncode)
            {WAITING}
        """
        runner = run(code, "--standby")
        first, second = runner.reports("asked", 2)
        assert (first["status"], second["status"]) == (0, 1)
        assert "cannot tell whose turn it is" in runner.log()
        assert [each["parent"] for each in runner.reports("fork")] == [first["pid"]]
        kill(first["pid"])
        assert runner.reports("fork", 2)[1]["parent"] == second["pid"]


@contextmanager
def slow_to_go(pid):
    """A stand-in for a GPU driver's teardown: a process's parent hears of its end after its tracer."""
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    try:
        yield
    finally:
        kill(pid)
        os.waitpid(pid, 0)


class TestAnEarlyTurn:
    CODE = WAITING.replace("await_turn()", "await_turn(early=True)")

    @pytest.mark.parametrize("flags", [[], ["--standby"]], ids=["fork", "standby"])
    def test_it_comes_before_the_last_engine_has_gone(self, run, flags):
        runner = run(self.CODE, *flags)
        for count in (1, 2):
            runner.reports("warm", count + len(flags))
            with slow_to_go(engine := runner.pids("active", count)[-1]):
                kill(engine)
                assert len(runner.found("ended with status 137", count)) == count
                assert runner.pids("active", count + 1)[-1] != engine
            eventually(lambda engine=engine: not exists(engine))

    @pytest.mark.parametrize(
        "code",
        [
            WAITING,
            f"subprocess.Popen(['sleep', '600']); {CODE}",
            f"subprocess.run('setsid sleep 600 &', shell=True); {CODE}",
        ],
        ids=["not asked for", "a child", "a daemon"],
    )
    def test_otherwise_the_next_engine_waits(self, run, code):
        runner = run(code, "--standby")
        first, second = runner.pids("warm", 2)
        with slow_to_go(first):
            kill(first)
            time.sleep(1)
            assert runner.pids("active") == [first]
        assert runner.pids("active", 2) == [first, second]

    @pytest.mark.parametrize("deed", ["os.closerange(3, 999)", "os.execvp('sleep', ['sleep', '600'])"])
    def test_an_engine_that_only_looks_dead_keeps_its_turn(self, run, deed):
        runner = run(self.CODE.replace("stay()", f"{deed}; stay()"), "--standby")
        first, _ = runner.pids("warm", 2)
        time.sleep(1)
        assert runner.pids("active") == [first]
        assert is_running(first)

    def test_so_does_one_whose_first_thread_alone_has_ended(self, run):
        code = f"""
            import ctypes, platform, threading
            {self.CODE.removesuffix("; stay()")}
            threading.Thread(target=lambda: (time.sleep(0.3), os.closerange(3, 999), stay())).start()
            ctypes.CDLL(None).syscall(dict(x86_64=60, aarch64=93)[platform.machine()], 3)  # one thread's exit
        """
        runner = run(code, "--standby")
        first, _ = runner.pids("warm", 2)
        time.sleep(1)
        assert runner.pids("active") == [first]

    @pytest.mark.parametrize("has_child", [False, True])
    def test_a_child_counts_while_it_is_still_the_dying_engines(self, run, tmp_path, has_child):
        """A stand-in calls the engine dying, as only a GPU's driver holds one up at that point."""
        patch = "from weightcache_daemon.process import tree; tree.dying_status = lambda pid: 137"
        write_script(tmp_path / "app" / "dying.py", patch)
        deed = "subprocess.Popen(['sleep', '600']); " * has_child + "os.closerange(3, 999); stay()"
        runner = run(self.CODE.replace("stay()", deed), "--restart=never", preload="dying")
        (engine,) = runner.pids("active", 1)
        if has_child:
            time.sleep(1)
            assert is_running(engine)
        else:
            assert runner.status() == 137

    @pytest.mark.parametrize("status", [0, 3])
    def test_the_status_is_kept(self, run, status):
        runner = run(
            f"weightcache.await_turn(early=True); report('up'); os._exit({status})", "--max-crashes=2"
        )
        assert runner.status() == status
        assert len(runner.reports("up")) == (2 if status else 1)


class TestListening:
    def test_a_connection_waits_for_the_next_engine(self, run, tmp_path):
        runner = run(ANSWERING)
        (first,) = runner.reports("up")
        address = ("127.0.0.1", first["port"])
        with socket.create_connection(address) as before:
            kill(first["pid"])
            with socket.create_connection(address) as during:
                second = runner.reports("up", 2)[1]
                (tmp_path / "go").touch()
                assert [int(each.recv(16)) for each in (before, during)] == [second["pid"]] * 2
        assert second["blocks"] == [True, False]

    def test_a_draining_engine_can_close_it(self, run):
        code = f"""
            listener = weightcache.listen("127.0.0.1", 0)
            signal.signal(signal.SIGTERM, lambda *_: listener.close())
            report("up", port=listener.getsockname()[1])
            {WAITING}
        """
        runner = run(code, "--standby")
        port = runner.reports("up")[0]["port"]
        eventually(lambda: len(children_of(runner.process.pid)) == 2)
        runner.process.terminate()

        def refuses():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port))

        eventually(refuses)
        assert runner.process.poll() is None

    def test_one_that_was_shut_down_is_opened_again(self, run):
        code = """
            import socket
            listener = weightcache.listen("127.0.0.1", 0)
            report("up", accepts=listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            listener.shutdown(socket.SHUT_RDWR)
            sys.exit(1)
        """
        runner = run(code, "--max-crashes=2")
        assert [each["accepts"] for each in runner.reports("up", 2)] == [1, 1]

    def test_both_calls_work_with_no_runner_and_a_taken_port_is_named_either_way(self, run):
        weightcache.await_turn()
        with weightcache.listen("127.0.0.1", 0) as listener:
            port = listener.getsockname()[1]
            text = f"cannot listen on '127.0.0.1', port {port}: .*in use"
            with pytest.raises(weightcache.SettingsError, match=text):
                weightcache.listen("127.0.0.1", port)
            run(f"weightcache.listen('127.0.0.1', {port})", "--restart=never").found(f"SettingsError: {text}")

    @pytest.mark.parametrize("host", ["", "::"])
    def test_every_address_means_those_of_ipv4_on_a_machine_with_no_ipv6(self, monkeypatch, host):
        monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
        with weightcache.listen(host, 0) as listener:
            assert listener.getsockname()[0] == "0.0.0.0"

    @pytest.mark.parametrize("address", [("127.0.0.1", 65536), ("127.0.0.1", "80"), (None, 80), ("\0", 0)])
    def test_a_bad_address_is_refused(self, address):
        with pytest.raises(weightcache.SettingsError, match="cannot listen"):
            weightcache.listen(*address)


@descriptor_transports
@pytest.mark.parametrize("flags", [[], ["--standby"]], ids=["fork", "standby"])
def test_the_example_streams_the_same_tokens_after_each_kill(
    run, serve, small_llama, socket_dir, tmp_path, transport, flags
):
    model = AutoModelForCausalLM.from_pretrained(small_llama)
    model.save_pretrained(folder := tmp_path / "model")
    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    tokens = tokenizer("The capital of France is").input_ids
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    for _ in range(8):
        tokens.append(int(model(torch.tensor([tokens], device=model.device)).logits[0, -1].argmax()))

    serve(folder, "--autotune=off", transport=transport).ready()
    words = [STREAMING_ENGINE, folder, "--host=127.0.0.1", "--port=0", "--warm-up"]
    env = {"WEIGHTCACHE_SOCKET_DIR": str(socket_dir), "OMP_NUM_THREADS": "2"}  # a fork must cope with them
    runner = run("", *flags, preload=None, words=words, env=env)
    port, engines = int(runner.found(r"serves on port (\d+)\n")[0]), set()
    for count in range(1, 4):
        runner.found("is warm", count + len(flags))
        engine, *found = stream(port, 8)
        assert found == tokens[-8:]
        engines.add(engine)
        kill(engine)
    assert len(engines) == 3
    assert ("takes over" in runner.log()) == bool(flags)
