"""Start vLLM or SGLang with the flags that make it attach to its keeper's weights."""

import argparse
import asyncio
import logging
import math
import os
import shlex
import signal
import sys
from collections.abc import Sequence

from weightcache import caches, terms
from weightcache.errors import CacheMissError, SettingsError, UnavailableError
from weightcache.lease import tally
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import LOAD_FORMAT, LOADER_CONFIG, VLLM
from weightcache.protocol.sockets import (
    FALLBACK_VARIABLE,
    SOCKET_DIR_VARIABLE,
    STARTED_PORT_VARIABLE,
    TIMEOUT_VARIABLE,
    SocketDir,
)
from weightcache.protocol.status import Result
from weightcache_daemon.cli import log_to
from weightcache_daemon.cli.arguments import add_socket_dir, after_dashes, seconds
from weightcache_daemon.launcher.command import Command
from weightcache_daemon.launcher.link import Link
from weightcache_daemon.launcher.watch import Watch
from weightcache_daemon.native import workers
from weightcache_daemon.native.engines import engine_for

log = logging.getLogger(__name__)

NAME = "launch"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
EXAMPLE = "weightcache launch --socket-dir /tmp/weightcache -- vllm serve /models/llama --port 8000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    add = parser.add_argument
    add(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"wait this long for the daemon (default: ${TIMEOUT_VARIABLE}, or for ever)",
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
    add("--plugin", action="store_true", help="for a keeper with --engine vllm-plugin")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the engine's usual command")


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # PID 1 has no default
    log_to(sys.stderr)
    command = Command.parse(after_dashes(arguments.command))
    for problem in matching.unsupported(command.options):
        raise SettingsError(problem)
    folder = SocketDir.locate(arguments.socket_dir)
    fallback = (
        arguments.fallback
        or os.environ.get(FALLBACK_VARIABLE) == "1"
        or command.options.mapping(LOADER_CONFIG).get("fallback") is True
    )
    watch, timeout = Watch(command.options, arguments.started_port), terms.patience(arguments.timeout)
    if arguments.plugin:
        seconds_to_wait = math.inf if timeout is None else timeout  # unset, the loader would soon give up
        environment = {SOCKET_DIR_VARIABLE: str(folder.path), TIMEOUT_VARIABLE: str(seconds_to_wait)}
        return watch.run(_for_plugin(command, fallback), environment, (), lambda: None, fallback)

    link = Link(folder)
    try:
        launch = link.await_launch(command.options.dialect.name, math.inf if timeout is None else timeout)
        engine = engine_for(launch, folder)
        gpus, narrowed = _daemons_first(launch.gpus, asyncio.run(workers.visible_gpus()))
        words = command.attaching(engine, gpus, fallback)
    except (CacheMissError, UnavailableError) as error:
        link.close()
        if isinstance(error, CacheMissError):
            tally(folder, Result.MISS, error.reason)
        if not fallback:
            raise
        log.warning("weightcache: loading from disk, since %s", error)
        tally(folder, Result.FALLBACK, error.reason)
        return watch.run(command.words, {}, (), lambda: None, fallback)
    preparation = pb.Preparation(cache_dir=launch.cache_dir)
    caches.follow(preparation)
    shared = caches.locate(preparation)
    environment = engine.environment(shared) | narrowed
    log.info("weightcache: attaching with %s", shlex.join(engine.client_flags(fallback)))
    return watch.run(
        words, environment, link.news(launch.key), lambda: tally(folder, Result.HIT, ""), fallback
    )


def _daemons_first(wanted: Sequence[str], visible: list[str]) -> tuple[Sequence[str], dict[str, str]]:
    """What the engine will see, and the environment for that. A privileged container sees every GPU."""
    if visible[: len(wanted)] == list(wanted) or not set(wanted) <= set(visible):
        return visible, {}
    given = os.environ.get(_VISIBLE)
    names = given.split(",") if given else list(map(str, range(len(visible))))
    return wanted, {_VISIBLE: ",".join(names[visible.index(gpu)] for gpu in wanted)}


def _for_plugin(command: Command, fallback: bool) -> list[str]:
    if command.options.dialect is not VLLM:
        raise SettingsError("--plugin is for vLLM alone")
    # Any other key of the loader's config was for the loader that this one replaces.
    kept = command.written.only(lambda flag: flag not in (LOAD_FORMAT, LOADER_CONFIG))
    extra = [f"{LOADER_CONFIG}.fallback=true"] * fallback
    return [*command.program, *kept.words, "--load-format=weightcache", *extra]
