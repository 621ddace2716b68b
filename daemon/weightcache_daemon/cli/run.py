"""Run a Python engine, and fork another as soon as it dies, with its imports already done."""

import argparse
import logging
import os
import signal
import sys
import time

from weightcache import runner
from weightcache.errors import SettingsError
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE
from weightcache_daemon.cli import ENVIRONMENT, log_to
from weightcache_daemon.cli.arguments import after_dashes, count
from weightcache_daemon.runner import preload
from weightcache_daemon.runner.loop import Forked, Runner
from weightcache_daemon.runner.script import Script
from weightcache_daemon.supervisor.restarts import LONG_RUN_SECONDS, Restart

log = logging.getLogger(__name__)

NAME = "run"
EXAMPLE = f"{SOCKET_DIR_VARIABLE}=/tmp/weightcache weightcache run --standby -- engine.py --port 8000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--preload",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        metavar="MODULES",
        help="what to import once, with commas between (default: torch and transformers, if installed)",
    )
    add("--standby", action="store_true", help="keep a second engine waiting in weightcache.await_turn()")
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
        help=f"give up after N runs in a row of under {LONG_RUN_SECONDS:g} s (default: %(default)s)",
    )
    add("words", nargs=argparse.REMAINDER, metavar="-- SCRIPT ARGS", help="or -- -m MODULE ARGS")


def run(arguments: argparse.Namespace) -> int:
    on_sigterm = signal.signal(signal.SIGTERM, _leave)  # PID 1 has no default
    if arguments.standby and arguments.restart == Restart.NEVER:
        raise SettingsError("a standby would never get its turn with --restart never; drop one of the two")
    log_to(sys.stderr)
    logging.getLogger("weightcache_daemon").propagate = False  # a preloaded module may set up logging
    if "GRPC_VERBOSITY" not in ENVIRONMENT:
        os.environ.pop("GRPC_VERBOSITY", None)
    script = Script.locate(after_dashes(arguments.words))
    if names := preload.defaults() if arguments.preload is None else arguments.preload:
        start = time.monotonic()
        preload.import_all(names, optional=arguments.preload is None)
        log.info("Preloaded in %.1f s", time.monotonic() - start)
    if arguments.standby:
        log.info("A standby follows once the engine has called weightcache.await_turn()")
    outcome = Runner(arguments.restart, arguments.max_crashes, arguments.standby).run()
    if not isinstance(outcome, Forked):
        return outcome
    # The engine leaves through this same call, so that Python joins its threads and runs its exit hooks.
    runner.connect(outcome.channel, outcome.is_standby)
    if signal.getsignal(signal.SIGTERM) is _leave:
        signal.signal(signal.SIGTERM, on_sigterm)
    preload.after_fork()
    return script.run()


def _leave(number: int, _: object) -> None:
    os._exit(128 + number)  # an import might swallow an exception
