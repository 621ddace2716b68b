"""Both programs' commands and flags."""

import argparse
from unittest import mock

from weightcache_daemon.cli.main import build_parser
from weightcache_operator.cli import _parse


def describe():
    yield from describe_parser("weightcache", build_parser())
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, *_: parser):
        operator = _parse()
    yield from describe_parser("weightcache-operator", operator)


def describe_parser(command, parser):
    yield command
    positionals = [each for each in parser._actions if not each.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from describe_parser(f"{command} {name}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                yield from _flag(command, flag, action)


def _flag(command, flag, action):
    name = f"{command} {flag}"
    values = {None: "a value", 0: "no value"}.get(action.nargs, f"values ({action.nargs})")
    yield name
    yield f"{name} takes {values}"
    # Which Pythons call a positional argument required when it can be empty varies.
    if action.required and action.nargs not in (argparse.ZERO_OR_MORE, argparse.REMAINDER):
        yield f"{command} requires {flag}"
    if isinstance(action, argparse._AppendAction):
        yield f"{name} can be repeated"
    if action.default not in (None, [], argparse.SUPPRESS):
        yield f"{name} defaults to {action.default}"
    if action.choices:
        yield f"{name} requires a listed value"
        yield from (f"{name} accepts {choice}" for choice in action.choices)
