"""A real `weightcache supervise`, and an engine for it that records each of its runs."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.processes import CLI, Keeper, eventually, python
from tests.support.runners import Logged

# SIGUSR1 makes it report again. `setup` may define `facts` to add to each report.
ENGINE = """
    import json, os, signal, sys

    def report(*_):
        with open(sys.argv[1], "a") as log:
            print(json.dumps({"pid": os.getpid(), **facts()}), file=log)

    facts = dict
    signal.signal(signal.SIGUSR1, report)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    exec(sys.argv[2])
    report()
    import time
    while True:
        time.sleep(0.05)
"""


class Supervisor(Keeper):
    """`status` and `ready` are those of its current keeper."""

    def __init__(
        self, serve, folder, scratch, *flags, engine=None, command=(), prefix=(), env=None, cwd=None
    ):
        self.folder = Path(folder)
        self._reports = scratch / "reports"
        self._reports.touch()
        command = command if engine is None else python(ENGINE, self._reports, engine)
        words = [*(f"--serve={each}" for each in serve), *flags, *(["--", *command] if command else [])]
        env = {"WEIGHTCACHE_SOCKET_DIR": str(folder), **(env or {})}
        self._logged = Logged([*prefix, *CLI, "supervise", *words], scratch / "log", env, cwd=cwd)
        self.process, self.log = self._logged.process, self._logged.log

    def __exit__(self, *_):
        self._logged.stop(signal.SIGKILL)

    def keeper(self):
        def find():
            for pid in self.children():
                with suppress(OSError):
                    if b"serve" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                        return pid
            return None

        return eventually(find)

    def reports(self, count=0):
        """All of the engine's, once there are that many."""
        self._logged.until(lambda: self._reports.read_text().count("\n") >= count)
        return [json.loads(line) for line in self._reports.read_text().split("\n")[:-1]]

    def ask_engine(self):
        earlier = self.reports(1)
        os.kill(earlier[-1]["pid"], signal.SIGUSR1)
        return self.reports(len(earlier) + 1)[-1]
