"""Our tables of SGLang's flags, and the command lines that we write, held to SGLang's own parser."""

import argparse
from pathlib import Path

import pytest

from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.options import Options
from weightcache.engines.sglang import server
from weightcache.engines.sglang.flags import SGLANG
from weightcache.errors import SettingsError

ENGINE = server.Sglang()
WATCHED = ("--host", "--port", "--grpc-mode", "--ssl-certfile")


@pytest.fixture(scope="module")
def parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("stand_in_cpu"))
        from sglang.srt.server_args import ServerArgs

        from weightcache.engines.sglang import plugin

        plugin.register()
        ServerArgs.add_cli_args(made := argparse.ArgumentParser())
        yield made


@pytest.fixture(scope="module")
def actions(parser):
    return {flag: action for action in parser._actions for flag in action.option_strings}


def options(*words):
    return Options.parse(SGLANG, words)


def test_an_alias_means_what_we_say(actions):
    """argparse takes any start of a flag that is not ambiguous."""
    for alias, flag in SGLANG.aliases.items():
        meant = [alias] if alias in actions else [each for each in actions if each.startswith(alias)]
        assert {actions[each].dest for each in meant} == {actions[flag].dest}, alias


def test_we_know_every_spelling_of_the_flags_that_we_read(actions):
    read = {*SGLANG.shaping, *SGLANG.unsupported, *SGLANG.aliases.values(), *WATCHED, *server._NO_STANDBY}
    spellings = [(flag, each) for flag in read & {*actions} for each in actions[flag].option_strings]
    assert [each for flag, each in spellings if options(each).get(flag) is None] == []
    assert {*read, *server._CHOSEN_BY_KEEPER} - actions.keys() == set()


def test_the_port_is_sglangs(actions):
    assert actions["--port"].default == SGLANG.port


def test_builders_on_two_nodes_meet_at_the_leader_and_take_no_clients_settings(parser, tmp_path):
    given = ENGINE.settle(options("--tp=2", "--host=0.0.0.0", "--api-key=a", "--delete-ckpt-after-loading"))
    start = BuilderStart(
        Recipe("org/small", "c" * 40, given.words, []), tmp_path, tmp_path, False, 2, 1, "::1"
    )
    got = parser.parse_args([each for each in ENGINE.building(start).words[2:] if "model-type" not in each])
    assert (got.nnodes, got.node_rank, got.dist_init_addr, got.revision) == (2, 1, "[::1]:7483", "c" * 40)
    assert (got.host, got.api_key, got.delete_ckpt_after_loading) == ("127.0.0.1", None, False)
    assert (got.load_format, got.disable_flashinfer_autotune) == ("weightcache", True)


@pytest.mark.parametrize(
    "word", ["--model-path=a", "--base-gpu-id=1", "--load-format=dummy", "--enable-eplb"]
)
def test_the_keeper_refuses_what_it_cannot_follow(word):
    with pytest.raises(SettingsError, match=word.partition("=")[0]):
        ENGINE.settle(options(word))
