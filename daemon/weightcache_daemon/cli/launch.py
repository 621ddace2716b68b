"""Start vLLM or SGLang with the flags that make it attach to its keeper's weights."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence

from weightcache.client import options
from weightcache.client.restarts import Restart
from weightcache.engines import starting
from weightcache.engines.command import Command
from weightcache.engines.dialect import INTERCEPT_VARIABLE
from weightcache.errors import SettingsError
from weightcache.protocol.sockets import FALLBACK_VARIABLE, STARTED_PORT_VARIABLE, TIMEOUT_VARIABLE, SocketDir
from weightcache_daemon.cli import log_to
from weightcache_daemon.cli.arguments import add_socket_dir, after_dashes, seconds
from weightcache_daemon.cli.started_port import StartedPort
from weightcache_daemon.process.runner import Forked, Runner

NAME = "launch"
EXAMPLE = "weightcache launch --socket-dir /tmp/weightcache -- vllm serve /models/llama --port 8000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_attaching_arguments(parser)
    parser.add_argument("--plugin", action="store_true", help="the same as without it")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the engine's usual command"
    )


def add_attaching_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    add = parser.add_argument
    add(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"wait this long for the keeper (default: ${TIMEOUT_VARIABLE}, or for ever)",
    )
    add(
        "--fallback",
        action="store_true",
        help=f"load from disk after a miss or the timeout (default: if ${FALLBACK_VARIABLE} is 1)",
    )
    add(
        "--started-port",
        type=int,
        metavar="PORT",
        default=os.environ.get(STARTED_PORT_VARIABLE) or None,
        help=f"listen here once the engine's /health has passed (default: ${STARTED_PORT_VARIABLE})",
    )


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # PID 1 has no default
    log_to(sys.stderr)
    if not (command := Command.find(after_dashes(arguments.command))):
        raise SettingsError(
            "after `--` give the engine's command: `vllm serve ...`, `sglang serve ...` "
            "or `python -m sglang.launch_server ...`"
        )
    if not shutil.which(command.program[0]):
        raise SettingsError(
            f"cannot start {command.program[0]!r}: there is no such program; check the command and PATH"
        )
    started_port = StartedPort(command.options, arguments.started_port)
    attached = attach(command, arguments)
    return _execute([*command.program, *attached.arguments], started_port.start, attached.explain_failure)


def attach(command: Command, arguments: argparse.Namespace) -> starting.AttachedStart:
    for problem in command.options.unsupported():
        raise SettingsError(problem)
    fallback = (
        arguments.fallback
        or os.environ.get(FALLBACK_VARIABLE) == "1"
        or command.engine.asks_for_fallback(command.options)
    )
    folder = SocketDir.locate(arguments.socket_dir)
    os.environ.pop(INTERCEPT_VARIABLE, None)  # or the engine would be handed to a launcher again
    starting.disarm(command.engine.dialect)
    return starting.prepare(command, folder, options.timeout_seconds(arguments.timeout), fallback)


def _execute(words: Sequence[str], on_start: Callable[[], None], on_failure: Callable[[], None]) -> int:
    """Under the runner's guard, which leaves no process of the engine's however this one ends."""
    outcome = Runner(Restart.NEVER, 1, False, on_start, on_failure).run()
    if not isinstance(outcome, Forked):
        return outcome
    try:
        os.execvp(words[0], list(words))
    except OSError as error:
        raise SettingsError(
            f"cannot start {words[0]!r}: {error.strerror}; check the command and PATH"
        ) from None
