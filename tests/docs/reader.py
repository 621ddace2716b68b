"""Someone who pastes the manual's blocks into a shell, on a machine with no GPU and no network."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.processes import CLI, status_at
from tests.support.runners import Logged


class Shell(Logged):
    """It stops at the first command that fails, and otherwise lasts as long as its background jobs."""

    def __init__(self, script, folder, log, env):
        command = ["bash", "-ec", f"{script}\necho the block has ended\nwait"]
        super().__init__(command, log, env, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True)

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def says(self, words):
        """All that it has said by then."""
        self.found(re.escape(words))
        return self.log()

    def done(self):
        return self.says("the block has ended")

    def ready(self, socket_dir=None):
        """The status of the keeper that it runs."""
        return self.until(lambda: (status := status_at(socket_dir)).ready and status)


class Reader:
    def __init__(self, folder, socket_dir, stack):
        self.folder, self._stack, self._count = folder, stack, 0
        self.names = {"/tmp/weightcache": socket_dir, "/models/": f"{folder}/models/"}
        self.write("bin/weightcache", f'#!/bin/sh\nexec {" ".join(CLI)} "$@"\n').chmod(0o755)
        os.environ.update(
            PATH=f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            WEIGHTCACHE_SOCKET_DIR=str(socket_dir),
            CUDA_VISIBLE_DEVICES="",
            HF_HUB_CACHE=str(folder / "hub"),
            HF_HUB_OFFLINE="1",
            OMP_NUM_THREADS="1",
            no_proxy="*",
        )

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def own(self, text):
        """With this machine's paths and ports for the manual's."""
        return re.sub("|".join(map(re.escape, self.names)), lambda found: str(self.names[found[0]]), text)

    def paste(self, script, **env):
        self._count += 1
        shell = Shell(self.own(script), self.folder, self.folder / f"shell-{self._count}.log", env)
        return self._stack.enter_context(shell)
