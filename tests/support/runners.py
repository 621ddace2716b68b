"""A real `weightcache run`, with scripts that report what happens to them."""

import json
import os
import re
import signal
import subprocess
import textwrap
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.support.processes import CLI, eventually

STREAMING_ENGINE = Path(__file__).parents[2] / "deploy/examples/engine/stream.py"
_PRELUDE = """
import json, os, signal, subprocess, sys, time
import weightcache

def report(event, **facts):
    os.write(1, f"REPORT {json.dumps(dict(event=event, pid=os.getpid(), **facts))}\\n".encode())

def stay():
    while True:
        time.sleep(0.05)
"""


def write_script(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(_PRELUDE + textwrap.dedent(code))
    return path


class Logged:
    """A command whose output goes to a file, as a stray would hold a pipe open."""

    def __init__(self, command, log, env=None, **options):
        self._log = log
        with log.open("a") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=os.environ | (env or {}), **options
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self._log.read_text()

    def until(self, check):
        """The first truthy result. It fails with the log if the command ends before that."""

        def holds():
            alive, result = self.process.poll() is None, check()
            assert result or alive, self.log()
            return result

        return eventually(holds, 300)

    def found(self, pattern, count=1):
        """Every match in the log, once there are that many."""
        self.until(lambda: len(re.findall(pattern, self.log())) >= count)
        return re.findall(pattern, self.log())

    def reports(self, event, count=1):
        return list(map(json.loads, self.found(rf'REPORT (\{{"event": "{event}".*\}})\n', count)))

    def pids(self, event, count=1):
        return [each["pid"] for each in self.reports(event, count)]

    def status(self):
        return self.process.wait(120)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.status()


def run_command(flags, *words):
    return [*CLI, "run", *flags, "--", *words]


def stream(port, count):
    """Yields the streaming engine's id, and then each token."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET", f"/generate?tokens={count}")
        with connection.getresponse() as reply:
            assert reply.status == 200
            yield int(reply.headers["Engine-Pid"])
            for line in reply:
                yield json.loads(line)["token"]
