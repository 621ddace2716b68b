"""Real keepers and engines, each in its own process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import grpc

from weightcache import UnavailableError
from weightcache.client import rpc
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, GET_STATUS, WATCH_STATUS
from weightcache.protocol.sockets import SocketDir

CLI = [sys.executable, "-m", "weightcache_daemon"]


def eventually(check, seconds=120):
    """The first truthy result. The limit only ends a hang; it is no speed test."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"


def http_get(address, path):
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def cli(*arguments, **options):
    return subprocess.run(
        [*CLI, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def assert_one_line_failure(done, reason, text):
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"weightcache: {reason}: ")
    assert text in line


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def with_tmpfs(folder, limit):
    """Put before a command, it gives that command alone a small disk at the folder."""
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {limit} small "$0" && exec "$@"', folder]


def run_engine(code, *arguments, prefix=(), **options):
    """Run code in a new interpreter, and return the JSON on its last line."""
    done = subprocess.run([*prefix, *python(code, *arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def children_of(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(path.parent.name))
    return sorted(found)


def memory_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def exists(pid):
    """A zombie does."""
    return os.path.exists(f"/proc/{pid}")


def is_running(pid):
    """A zombie is not."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def has_ended(pid):
    """A process shows as a zombie before its other threads have gone, and its parent hears only then."""
    with suppress(FileNotFoundError):
        return not is_running(pid) and len(os.listdir(f"/proc/{pid}/task")) == 1
    return True


def status_at(folder):
    """An empty status until a keeper listens."""
    try:
        return rpc.call(SocketDir.locate(folder), GET_STATUS, pb.StatusRequest())
    except UnavailableError:
        return pb.Status()


def _watch_until_ready(folder):
    """Or for a while. Asking a keeper again and again would take a twelfth of a core."""
    with (
        suppress(grpc.RpcError, OSError),
        SocketDir(folder).addressable() as place,
        grpc.insecure_channel(place.grpc_target, CHANNEL_OPTIONS) as channel,
    ):
        any(each.ready for each in WATCH_STATUS.on(channel)(pb.StatusRequest(), timeout=10))


class Keeper:
    def __init__(self, model, folder, *flags, env=None, stderr=subprocess.PIPE, cwd=None, prefix=()):
        self.folder = Path(folder)
        self.process = subprocess.Popen(
            [*prefix, *CLI, "serve", str(model), "--socket-dir", str(folder), *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            cwd=cwd,
            env={**os.environ, **(env or {})},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
        if not self.process.stdout.closed:
            self.process.communicate()

    def status(self):
        assert self.process.poll() is None, self.process.communicate()
        return status_at(self.folder)

    def ready(self):
        def is_ready():
            # The call comes last, as it fails if the keeper has exited, and makes a fork wait for gRPC.
            _watch_until_ready(self.folder)
            return self.status().ready

        eventually(is_ready, 300)
        return self

    def children(self):
        return children_of(self.process.pid)

    def descriptors(self):
        """What each open one is."""
        found = []
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found.append(os.readlink(path))
        return found

    def segments(self):
        return sum("memfd:weightcache" in each or "nvidia" in each for each in self.descriptors())

    def command(self, *arguments):
        return cli(*arguments, "--socket-dir", self.folder)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.finished()

    def finished(self):
        out, err = self.process.communicate(timeout=120)
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, out, err)
