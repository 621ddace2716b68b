"""A stand-in for a container: its own root, processes, IPC and network, around an environment."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.processes import children_of, eventually

_NAMESPACES = ["--mount", "--pid", "--ipc", "--net"]
_SYSTEM = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr", sys.base_prefix]
_DEVICES = ["null", "zero", "random", "urandom"]
_GET = """
import sys, time, urllib.request
while True:
    try:
        sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())
        break
    except OSError as error:
        if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
            raise
        time.sleep(0.2)
"""


def _set_up(root, read_only, volumes):
    yield ["ip", "link", "set", "lo", "up"]
    yield ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", root]
    yield ["mkdir", f"{root}/proc", f"{root}/dev"]
    yield ["mkdir", "--mode=1777", f"{root}/tmp", f"{root}/dev/shm"]
    yield ["mount", "-t", "proc", "proc", f"{root}/proc"]
    for name in _DEVICES:
        yield ["touch", f"{root}/dev/{name}"]
        yield ["mount", "--bind", f"/dev/{name}", f"{root}/dev/{name}"]
    for mounts, mode in ((read_only, "ro"), (volumes, "rw")):
        for target, source in mounts.items():
            yield ["mkdir", "-p", f"{root}{target}"]
            yield ["mount", "--bind", "-o", mode, source, f"{root}{target}"]


class Container:
    """`files` and `volumes` map folders inside to folders outside. It has no GPU."""

    def __init__(self, root, environment, command, *, user, env, files, volumes):
        root.mkdir()
        same = {str(path): path for path in [*_SYSTEM, environment.folder] if Path(path).exists()}
        variables = {"PATH": f"{environment.folder}/bin:/usr/bin:/bin", **env}
        self._root = root
        self._enter = ["chroot", f"--userspec={user}", root, "env", "-i", *map("=".join, variables.items())]
        steps = [*_set_up(root, same | files, volumes), ["exec", *self._enter, *command]]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        # A change of user clears the signal that --kill-child relies on, so `stop` signals the child itself.
        self._process = subprocess.Popen(["unshare", *_NAMESPACES, "--fork", "sh", "-ec", script])
        self._pid = eventually(self._started)

    def _started(self):
        assert self._process.poll() is None, "the container has exited"
        for pid in children_of(self._process.pid):
            if Path(f"/proc/{pid}/root").readlink() == self._root:
                return pid
        return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def stop(self, number):
        """Returns its exit status."""
        if self._process.poll() is None:
            os.kill(self._pid, number)
        return self._process.wait(120)

    def execute(self, *command):
        assert self._process.poll() is None, "the container has exited"
        inside = ["nsenter", f"--target={self._pid}", *_NAMESPACES, *self._enter]
        return subprocess.run([*inside, *command], stdout=subprocess.PIPE, text=True)

    def get(self, port, path):
        """From its own loopback. It waits until the port is open, or the container ends."""
        return self.execute("python", "-c", _GET, f"http://127.0.0.1:{port}{path}").stdout
