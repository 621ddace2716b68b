"""Many engines, each forked from one process that has imported torch and has not touched a GPU."""

import pytest

from tests.support.gpu import used_bytes
from tests.support.models import save_constant
from tests.support.processes import eventually, memory_mib
from tests.support.transports import MEMFD, descriptor_transports

CROWD = """
    import signal

    def start(count):
        '''Engines that attach all at once, each say what they got, and stay.'''
        (wait, go), (hear, say), pids = os.pipe(), os.pipe(), []
        for _ in range(count):
            if not (pid := os.fork()):
                try:
                    os.close(go)
                    os.read(wait, 1)
                    cache = weightcache.attach()
                    os.write(say, b"%d" % cache.tensors["weight"][-1].item())
                    os.close(say)
                    signal.alarm(300)
                    signal.pause()
                finally:
                    os._exit(1)
            pids.append(pid)
        for descriptor in (wait, go, say):
            os.close(descriptor)
        with open(hear) as answers:
            return pids, answers.read()

    def kill(pids):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        return [os.waitpid(pid, 0)[1] for pid in pids]

    def cycles(count, together=10):
        heard = ""
        for _ in range(count // together):
            pids, answers = start(together)
            assert kill(pids) == [signal.SIGKILL] * together
            heard += answers
        return heard
"""
FORKS = """
    import signal
    from weightcache.client import rpc
    from weightcache.protocol import messages, services, sockets

    def attach_and_fork():
        cache, folder = weightcache.attach(), sockets.SocketDir.locate(None)
        rpc.call(folder, services.GET_STATUS, messages.StatusRequest())
        if not (pid := os.fork()):
            signal.alarm(60)  # ends a hang
            try:
                status = rpc.call(folder, services.GET_STATUS, messages.StatusRequest())
                os._exit(0 if status.ready else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1]
"""


@pytest.fixture
def keeper(serve, tmp_path, transport):
    return serve(save_constant(tmp_path / "model.safetensors", 7, 1 << 20), transport=transport).ready()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "transport", [MEMFD, pytest.param("vmm", marks=[pytest.mark.gpu, pytest.mark.alone])]
)
def test_64_engines_attach_at_once_and_1000_killed_ones_leak_nothing(keeper, engine, transport):
    gpu_bytes = used_bytes if transport == "vmm" else int
    crowd, descriptors, memory = engine(CROWD), len(keeper.descriptors()), gpu_bytes()
    assert crowd.run("pids, answers = start(64); answers") == "7" * 64
    assert keeper.status().leases == 64
    crowd.run("kill(pids)")

    assert crowd.run("cycles(100)") == "7" * 100
    warmed_up = memory_mib(keeper.process.pid, "VmRSS")
    assert crowd.run("cycles(900)") == "7" * 900
    eventually(lambda: keeper.status().leases == 0)
    eventually(lambda: len(keeper.descriptors()) <= descriptors and gpu_bytes() <= memory)
    assert memory_mib(keeper.process.pid, "VmRSS") - warmed_up < 2


@descriptor_transports
def test_200_forks_straight_after_an_attach_and_a_call_can_use_grpc(keeper, engine):
    parents = [engine(FORKS).begin("[attach_and_fork() for _ in range(50)]") for _ in range(4)]
    assert [status for parent in parents for status in parent.result()] == [0] * 200
