"""Run vLLM, SGLang or a Python engine, and fork another as soon as it dies, with its imports already done."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial

from weightcache.client import turn
from weightcache.client.lease import tally
from weightcache.client.restarts import LONG_RUN_SECONDS, Restart
from weightcache.engines.base import Supervision
from weightcache.engines.command import Command
from weightcache.errors import SettingsError
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE, SocketDir
from weightcache.protocol.status import Cause, Result
from weightcache_daemon.cli import ENVIRONMENT, launch, log_to
from weightcache_daemon.cli.arguments import after_dashes, count
from weightcache_daemon.cli.started_port import StartedPort
from weightcache_daemon.process import environment, preload
from weightcache_daemon.process.nursery import open_nursery
from weightcache_daemon.process.runner import Forked, Runner
from weightcache_daemon.process.script import Script

log = logging.getLogger(__name__)

NAME = "run"
EXAMPLE = f"{SOCKET_DIR_VARIABLE}=/tmp/weightcache weightcache run -- vllm serve /models/llama"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--preload",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        metavar="MODULES",
        help="what to import once, with commas between (default: vLLM, or torch and transformers)",
    )
    add(
        "--standby",
        action="store_true",
        help="keep a second vLLM core or SGLang ready, or a script in weightcache.await_turn()",
    )
    add(
        "--restart",
        choices=Restart.ALL,
        default=Restart.ON_FAILURE,
        help="when to replace the engine (default: %(default)s)",
    )
    add(
        "--max-crashes",
        type=count,
        default=5,
        metavar="N",
        help=f"give up after N bad runs in a row: a run is bad if it lasts under {LONG_RUN_SECONDS:g} s once "
        "ready, or if vLLM's core serves none of its requests (default: %(default)s)",
    )
    launch.add_attaching_arguments(parser)
    add(
        "words",
        nargs=argparse.REMAINDER,
        metavar="-- SCRIPT ARGS",
        help="or -m MODULE ARGS, or vllm serve ARGS, or sglang serve ARGS",
    )


def run(arguments: argparse.Namespace) -> int:
    on_sigterm = signal.signal(signal.SIGTERM, _leave)  # PID 1 has no default
    if arguments.standby and arguments.restart == Restart.NEVER:
        raise SettingsError("a standby would never get its turn with --restart never; drop one of the two")
    log_to(sys.stderr)
    logging.getLogger("weightcache_daemon").propagate = False  # a preloaded module may set up logging
    if "GRPC_VERBOSITY" not in ENVIRONMENT:
        os.environ.pop("GRPC_VERBOSITY", None)
    words = after_dashes(arguments.words)
    # A script's own arguments may mention an engine.
    command = None if not words or words[0] == "-m" or words[0].endswith(".py") else Command.find(words)
    script, forker = _server(command, arguments) if command else _script(words, arguments)
    outcome = forker.run()
    if not isinstance(outcome, Forked):
        return outcome
    # The engine leaves through this same call, so that Python joins its threads and runs its exit hooks.
    turn.connect(outcome.channel, outcome.is_standby)
    if signal.getsignal(signal.SIGTERM) is _leave:
        signal.signal(signal.SIGTERM, on_sigterm)
    preload.after_fork()
    return script.run()


def _script(words: list[str], arguments: argparse.Namespace) -> tuple[Script, Runner]:
    if arguments.socket_dir or arguments.fallback or arguments.timeout is not None:
        raise SettingsError(
            "--socket-dir, --timeout and --fallback are for vLLM and SGLang; a script attaches by itself"
        )
    script = Script.locate(words)
    with environment.noting_reads():
        _preload(arguments.preload, preload.defaults())
    if arguments.standby:
        log.info("A standby follows once the engine has called weightcache.await_turn()")
    return script, Runner(arguments.restart, arguments.max_crashes, arguments.standby)


def _server(command: Command, arguments: argparse.Namespace) -> tuple[Script, Runner]:
    engine = command.engine
    if arguments.standby and (problem := engine.why_no_standby(command.options)):
        raise SettingsError(f"{problem}; change that, or drop --standby")
    module = engine.forked_module(command.program)
    started_port = StartedPort(command.options, arguments.started_port)
    attached = launch.attach(command, arguments)
    _preload(arguments.preload, engine.preloads())
    # A server whose core has failed can shut down with status 0.
    restart = Restart.NEVER if arguments.restart == Restart.NEVER else Restart.ALWAYS
    supervision = Supervision(arguments.standby, arguments.max_crashes, open_nursery)
    engine.ready_to_fork(supervision if restart == Restart.ALWAYS else None)
    preload.check_forkable(engine.dialect.name)
    count_restart = partial(tally, SocketDir.locate(arguments.socket_dir), Result.RESTART, Cause.SERVER)
    script = Script("-m", module, [*command.subcommand, *attached.arguments])
    # A server that wants its successor forked ahead says so by awaiting its turn.
    may_fork_ahead = restart == Restart.ALWAYS
    return script, Runner(
        restart,
        arguments.max_crashes,
        may_fork_ahead,
        started_port.start,
        attached.explain_failure,
        count_restart,
        reports_start=True,
    )


def _preload(given: Sequence[str] | None, defaults: Sequence[str]) -> None:
    if names := defaults if given is None else given:
        start = time.monotonic()
        preload.import_all(names, optional=given is None)
        log.info("Preloaded in %.1f s", time.monotonic() - start)


def _leave(number: int, _: object) -> None:
    os._exit(128 + number)  # an import might swallow an exception
