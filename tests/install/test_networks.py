"""Each real program's ports, with the addresses that its pod gives it, on each kind of network."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.install import networks
from tests.install.test_operator import CERTIFICATE, KUBECONFIG
from tests.support.processes import CLI, eventually, python
from tests.support.snapshots import cache, replica
from weightcache_operator.controller.authority import KEY_VARIABLE, Authority, new_key

pytestmark = [pytest.mark.usefixtures("as_root"), pytest.mark.parametrize("kind", networks.ADDRESSES)]

OPERATOR = [sys.executable, "-m", "weightcache_operator"]
ASK = """
    import http.client, socket, sys
    for host in sys.argv[1].split():
        for port, _, path in (each.partition("/") for each in sys.argv[2:]):
            socket.create_connection((host, int(port))).close()
            if path:
                connection = http.client.HTTPConnection(host, int(port))
                connection.request("GET", f"/{path}")
                assert connection.getresponse().status == 200
"""


@contextmanager
def running(kind, command, **variables):
    isolated = ["unshare", "--net", sys.executable, networks.__file__, kind]
    with subprocess.Popen([*isolated, *command], env=os.environ | variables) as process:
        try:
            own = os.readlink("/proc/self/ns/net")
            eventually(lambda: os.readlink(f"/proc/{process.pid}/ns/net") != own)
            yield process
        finally:
            process.kill()


def await_answers(process, kind, *ports):
    """A port with a path must answer a GET, and any other must accept a connection."""
    inside = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
    ask = [*inside, *python(ASK, " ".join(networks.ADDRESSES[kind]), *ports)]

    def answers():
        assert process.poll() is None, "it has exited"
        return subprocess.run(ask, capture_output=True).returncode == 0

    eventually(answers)


@pytest.fixture
def kubeconfig(tmp_path):
    (path := tmp_path / "kubeconfig").write_text(KUBECONFIG)
    return str(path)


def test_the_webhook(kind, kubeconfig, tmp_path):
    subprocess.run(CERTIFICATE.split(), cwd=tmp_path, check=True, capture_output=True)
    command = [*OPERATOR, "webhook", "--image=a", f"--tls-dir={tmp_path}"]
    with running(kind, command, KUBECONFIG=kubeconfig) as webhook:
        await_answers(webhook, kind, "10250", "8080/healthz", "8081/metrics")


def test_the_controller(kind, kubeconfig):
    command = [*OPERATOR, "controller", "--image=a", "--node-root=/a"]
    key = subprocess.check_output(
        ["openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1"], text=True
    )
    with running(kind, command, KUBECONFIG=kubeconfig, **{KEY_VARIABLE: key}) as controller:
        await_answers(controller, kind, "8080/healthz", "8081/metrics")


def test_the_keeper(kind, tmp_path):
    (container,) = replica(cache()).body["spec"]["containers"]
    addresses = [each for each in container["args"] if "-address=" in each]
    pem = Authority(new_key()).issue("cache").pem.decode()
    command = [*CLI, "serve", *addresses, f"--socket-dir={tmp_path}", "--linger=600", str(tmp_path / "none")]
    with running(kind, command, WEIGHTCACHE_TLS_PEM=pem) as keeper:
        await_answers(keeper, kind, "7480", "7481/metrics", "7482")


def test_an_engine_that_listens_with_no_host(kind):
    code = "import signal, weightcache; listener = weightcache.listen('', 8000); signal.pause()"
    with running(kind, python(code)) as engine:
        await_answers(engine, kind, "8000")
