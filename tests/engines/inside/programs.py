"""Runs an engine's command in this process, through the wheel's own entry point."""

import argparse
import os
import runpy
import sys
import traceback
from contextlib import suppress
from importlib import metadata
from unittest import mock


class Reached(BaseException):
    """Ends a program where it would need a GPU, or a port."""


def reached(*found):
    raise Reached(*found)


def run(words):
    """What the program had at the point where it was ended."""
    try:
        with mock.patch.object(argparse.ArgumentParser, "error", _complain):
            if words[1] == "-m":
                sys.argv = words[2:]
                runpy.run_module(words[2], run_name="__main__")
            else:
                sys.argv = words
                metadata.entry_points(group="console_scripts")[words[0]].load()()
    except Reached as end:
        return end.args
    raise AssertionError(f"{words} ended by itself")


def in_background(words):
    """The id of the new process, and of its group."""
    if not (child := os.fork()):
        os.setsid()
        with suppress(SystemExit):
            try:
                run(words)
            except Exception:
                traceback.print_exc()
        os._exit(0)
    return child


def table(parser):
    """Each flag with all its spellings, its field, and its default."""
    return {
        flag: {"spellings": action.option_strings, "field": action.dest, "default": action.default}
        for action in parser._actions
        for flag in action.option_strings
    }


def _complain(_, message):
    raise ValueError(message)
