"""Starts a throwaway cluster that has the chart and stays, or ends it."""

import argparse
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

from tools.sandbox import CACHE, CannotRunError
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import ENGINE, OPERATOR
from tools.sandbox.progress import step
from tools.sandbox.start import throwaway_cluster

_FOLDER = CACHE / "up"
# It has the PID of the process that holds the cluster, and is locked for as long as that lives.
_HOLDER = _FOLDER / "holder"
_LOG = _FOLDER / "log"
_BIN = _FOLDER / "bin"


def up() -> None:
    if _is_up():
        print("A cluster is up already.")
    else:
        _remove_wrappers()
        with step("Starting a throwaway cluster, and installing the chart"), _LOG.open("w") as log:
            command = [sys.executable, "-m", __spec__.name, "hold"]
            holder = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            while not (_BIN / "kubectl").exists():
                if holder.poll() is not None:
                    sys.exit(_LOG.read_text())
                time.sleep(0.5)
    print(f"\nTo reach it with kubectl and helm:\n\n  export PATH={shlex.quote(str(_BIN))}:$PATH")
    print("  kubectl apply -f deploy/examples/smollm.yaml\n  kubectl get weightcaches --watch")
    print("\n`make down` ends it.")


def down() -> None:
    if not _is_up():
        print("No cluster is up.")
        return
    with step("Ending the cluster"), _HOLDER.open() as holder:
        os.kill(int(holder.read()), signal.SIGTERM)
        fcntl.flock(holder, fcntl.LOCK_SH)


def hold() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with _HOLDER.open("a") as holder, ExitStack() as stack:
        fcntl.flock(holder, fcntl.LOCK_EX)
        holder.truncate(0)
        print(os.getpid(), file=holder, flush=True)
        stack.callback(_remove_wrappers)
        try:
            cluster = stack.enter_context(throwaway_cluster([OPERATOR, ENGINE]))
        except CannotRunError as error:
            sys.exit(str(error))
        cluster.install_chart()
        for program in ("helm", "kubectl"):
            _write_wrapper(cluster, program)
        signal.pause()


def _is_up() -> bool:
    with _HOLDER.open("a") as holder:
        try:
            fcntl.flock(holder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _write_wrapper(cluster: Cluster, program: str) -> None:
    """A local cluster has a network of its own, so a kubeconfig alone would not reach it."""
    variables = [f"{name}={value}" for name, value in cluster.env.items() if os.environ.get(name) != value]
    path = _BIN / program
    path.write_text(f'#!/bin/sh\nexec env {shlex.join([*variables, *cluster.command(program)])} "$@"\n')
    path.chmod(0o755)


def _remove_wrappers() -> None:
    for path in _BIN.iterdir():
        path.unlink()


if __name__ == "__main__":
    actions = {each.__name__: each for each in (up, down, hold)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    _BIN.mkdir(parents=True, exist_ok=True)
    actions[parser.parse_args().action]()
