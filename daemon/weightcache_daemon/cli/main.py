"""Parses the command line, and turns an error into one line."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightcache.errors import WeightCacheError
from weightcache.protocol.status import as_failure, failure_line
from weightcache_daemon.cli import (
    doctor,
    launch,
    parking,
    plan,
    reload,
    run,
    serve,
    status,
    supervise,
    verify,
)
from weightcache_daemon.software import VERSION

COMMANDS = (serve, run, supervise, launch, status, doctor, verify, reload, plan, parking.PARK, parking.WAKE)


class _Formatter(argparse.HelpFormatter):
    """Leaves an example on one line, so that it can be copied."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if text.startswith("example") else super()._fill_text(text, width, indent)


class _CommandParser(argparse.ArgumentParser):
    """Refuses an unknown flag itself, so that the error comes with this command's usage."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        arguments, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments, unknown


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="weightcache",
        description="Keep model weights in memory while engines restart.",
        epilog=f"examples:\n  {serve.EXAMPLE}\n  {status.EXAMPLE}\n  {doctor.EXAMPLE}",
        formatter_class=_Formatter,
    )
    parser.add_argument("--version", action="version", version=f"weightcache {VERSION or '(not installed)'}")
    parser.set_defaults(failure_file=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)
    for command in COMMANDS:
        subparser = commands.add_parser(
            command.NAME,
            help=command.__doc__,
            description=command.__doc__,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=_Formatter,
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
