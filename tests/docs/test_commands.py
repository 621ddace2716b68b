"""Every command that the manual shows is one that its program takes, whether or not it can run here."""

import argparse
import re
import subprocess

import pytest
import tomllib

from tests.docs.pages import BLOCKS, PAGES, code_in, commands, prose
from tests.support.chart import run
from tools.sandbox import ROOT, programs
from weightcache.engines.command import Command
from weightcache_daemon.cli import components
from weightcache_daemon.cli.main import build_parser, parse


def each(*programs):
    found = commands(*programs)
    assert found
    return pytest.mark.parametrize("words", [pytest.param(words, id=str(block)) for block, words in found])


def subcommands():
    (action,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return action.choices


@pytest.mark.parametrize("block", [each for each in BLOCKS if each.language == "sh"], ids=str)
def test_shell_is_well_formed(block):
    done = subprocess.run(["sh", "-n"], input=block.text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each("weightcache", "vllm")
def test_our_parsers_take_it(words):
    """They raise, or exit, where they do not."""
    if words[0] == "weightcache":
        arguments = parse(words[1:])
        if words[1] == "serve":
            assert components.settings_from(arguments)[0].model == words[2]
        if words[1] != "launch" and words[1:4] != ["run", "--", "vllm"]:
            return
        words = words[words.index("--") + 1 :]
    assert list(Command.find(words).options.unsupported()) == []


@each("make")
def test_make_has_the_target_and_its_variables(words):
    recipe = run("make", "--dry-run", "--directory", ROOT, *words[1:])
    assert "Nothing to be done" not in recipe
    assert [word for word in words if "=" in word and word.partition("=")[2] not in recipe] == []


def test_the_package_has_the_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installs = " ".join(word for _, words in commands("pip") for word in words)
    named = {name for listed in re.findall(r"\[(.*?)\]", installs) for name in listed.split(",")}
    assert named
    assert named <= extras.keys()


def test_the_chart_renders_with_the_values():
    releases = [words for _, words in commands("helm") if words[1] in ("install", "upgrade")]
    assert releases
    for words in releases:
        settings = [words[at + 1] for at, word in enumerate(words) if word == "--set"]
        flags = [f"--set={each}" for each in settings]
        rendered = run(programs.find("helm"), "template", ROOT / "charts/weightcache", *flags)
        assert [each for each in settings if each.partition("=")[2] not in rendered] == []


def test_commands_in_running_text_have_the_flags_shown():
    known = {name: set(parser._option_string_actions) for name, parser in subcommands().items()}
    shown = [code for page in PAGES for code in code_in(prose(page)) if re.match(r"weightcache \w", code)]
    assert shown
    for code in shown:
        name, flags = code.split()[1], re.findall(r"(?<=[ \[])--[\w-]+", re.split(r"-- ", code)[0])
        assert name in known, code
        assert set(flags) <= known[name], code
