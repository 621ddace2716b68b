"""Parses the command line, and turns an error into one line."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from weightcache.errors import WeightCacheError
from weightcache.protocol.status import as_failure, failure_line
from weightcache_daemon.cli import launch, parking, plan, reload, run, serve, status, supervise, verify


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightcache", description="Keep model weights in memory while engines restart."
    )
    parser.set_defaults(failure_file=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (serve, run, supervise, launch, status, verify, reload, plan, parking.PARK, parking.WAKE):
        subparser = commands.add_parser(
            command.NAME,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"example: {command.EXAMPLE}",
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] == supervise.NAME:
        return supervise.parse(build_parser(), words)
    return build_parser().parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except WeightCacheError as error:
        line = failure_line(as_failure(error))
        print(line, file=sys.stderr)
        if arguments.failure_file:
            with contextlib.suppress(OSError):
                Path(arguments.failure_file).write_text(line, encoding="utf-8")
        return 1
