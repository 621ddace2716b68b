"""Real keepers and engines, each in its own process."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from weightcache import UnavailableError, rpc
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_STATUS
from weightcache.protocol.sockets import SocketDir

CLI = [sys.executable, "-m", "weightcache_daemon"]


def eventually(check, seconds=120):
    """The first truthy result. The limit only ends a hang; it is no speed test."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(0.05)
    return result


def cli(*arguments, **options):
    return subprocess.run(
        [*CLI, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_engine(code, *arguments, prefix=(), **options):
    """Run code in a new interpreter, and return the JSON on its last line."""
    done = subprocess.run([*prefix, *python(code, *arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


class Keeper:
    def __init__(self, model, folder, *flags, env=None, stderr=subprocess.PIPE):
        self.folder = Path(folder)
        self.process = subprocess.Popen(
            [*CLI, "serve", str(model), "--socket-dir", str(folder), *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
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
        """An empty status until the keeper listens."""
        assert self.process.poll() is None, self.process.communicate()
        try:
            return rpc.call(SocketDir(self.folder), GET_STATUS, pb.StatusRequest())
        except UnavailableError:
            return pb.Status()

    def ready(self):
        eventually(lambda: self.status().ready, 300)
        return self

    def children(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        return [int(pid) for path in tasks.glob("*/children") for pid in path.read_text().split()]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.finished()

    def finished(self):
        out, err = self.process.communicate(timeout=120)
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, out, err)
