"""Runs a command, and leaves none of its descendants when it ends or when standard input closes.

That happens however the keeper dies. A daemon's ranks could otherwise outlive it, with the GPUs' memory.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from signal import SIGTERM

from weightcache_daemon.supervisor import processes, tree


def main(command: Sequence[str]) -> int:
    signals = processes.Signals()
    processes.adopt_orphans()
    try:
        child = processes.spawn(command, os.environ, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"error: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return processes.CANNOT_START
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    return tree.see_out(child, signals, lambda _: processes.kill_group(child.pid))


def _stop_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), SIGTERM)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
