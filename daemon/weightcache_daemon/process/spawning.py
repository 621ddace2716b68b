"""Starts builders, and the engines that builders run."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

from weightcache_daemon.process import system
from weightcache_daemon.process.interpreter import module_command


async def spawn_connected(
    module: str, environment: Mapping[str, str]
) -> tuple[asyncio.subprocess.Process, socket.socket]:
    """As the leader of a group of its own. Its argument is the descriptor of the socket's other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *module_command(module, str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,  # Ctrl-C is for its parent to act on
        )
    ours.setblocking(False)
    return process, ours


def spawn_piped(words: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """In our own group, with all its output in one pipe. Its orphans become ours."""
    system.adopt_orphans()
    return subprocess.Popen(
        module_command(*words),
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
