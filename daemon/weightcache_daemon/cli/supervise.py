"""Run a keeper, and an engine if one is given, and start each again when it ends."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from weightcache.client.restarts import Restart
from weightcache.errors import SettingsError
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE, SocketDir
from weightcache_daemon.cli import ENVIRONMENT, log_to, serve
from weightcache_daemon.process import supervisor
from weightcache_daemon.process.interpreter import module_command

NAME = "supervise"
EXAMPLE = (
    f"{SOCKET_DIR_VARIABLE}=/tmp/weightcache "
    "weightcache supervise --serve=/models/llama --serve=--dtype=float16 -- python engine.py"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --serve=ARG [--serve=ARG ...] [--restart WHEN] [-- COMMAND ARGS...]"
    parser.allow_abbrev = False  # `parse` knows only the whole name
    parser.add_argument("--serve", metavar="ARG", help="the next argument of `weightcache serve`")
    parser.add_argument(
        "--restart",
        choices=Restart.ALL,
        default=Restart.ALWAYS,
        help="when to start COMMAND again (default: %(default)s)",
    )


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Keeps the children's arguments from argparse, which drops a value of `--` in some releases."""
    own, for_serve, rest = [], [], iter(words)
    for word in rest:
        if word == "--":
            break
        if word.startswith("--serve="):
            for_serve.append(word.partition("=")[2])
        elif word == "--serve" and (value := next(rest, None)) is not None:
            for_serve.append(value)
        else:
            own.append(word)
    arguments = parser.parse_args(own)
    arguments.serve, arguments.command = for_serve, list(rest)
    return arguments


class _ServeParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(
            f"the --serve values are no valid arguments of `weightcache serve`: {message}; "
            "give one --serve=ARG for each"
        )


def run(arguments: argparse.Namespace) -> int:
    serve.add_arguments(checker := _ServeParser(add_help=False))
    SocketDir.locate(checker.parse_args(arguments.serve).socket_dir)  # no restart would mend that
    log_to(sys.stderr)
    keeper = module_command("weightcache_daemon", serve.NAME, *arguments.serve)
    return supervisor.run(keeper, arguments.command, arguments.restart, ENVIRONMENT)
