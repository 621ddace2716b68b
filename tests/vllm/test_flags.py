"""Our tables of vLLM's flags, and the command lines that we write, held to vLLM's own parser."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.command import Command
from weightcache.engines.options import Options
from weightcache.engines.vllm import server
from weightcache.engines.vllm.flags import VLLM
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb

ENGINE = server.Vllm()
# Those that the launcher reads, beside the tables' own.
WATCHED = ("--host", "--port", "--uds", "--headless", "--grpc", "--ssl-certfile", "--ssl-cert-reqs")


@pytest.fixture(scope="module")
def parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("stand_in_cpu"))  # the parser asks for a device
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        whole = FlexibleArgumentParser()
        whole.serve = ServeSubcommand().subparser_init(whole.add_subparsers())
        yield whole


@pytest.fixture(scope="module")
def actions(parser):
    return {flag: action for action in parser.serve._actions for flag in action.option_strings}


def options(*words):
    return Options.parse(VLLM, words)


def builders_words(folder, *arguments, nodes=1, node_rank=0, autotune=True):
    recipe = Recipe("org/small", "c" * 40, ENGINE.settle(options(*arguments)).words, [])
    start = BuilderStart(recipe, folder, folder / "http", autotune, nodes, node_rank, "127.0.0.2")
    return list(ENGINE.building(start).words[1:])


def engines_words(*written, cached=(), fallback=False):
    command, manifest = Command.find(["vllm", "serve", *map(str, written)]), pb.Manifest()
    manifest.fingerprint.source.names.append("org/small")
    Recipe("org/small", None, cached, []).store(manifest)
    return ["serve", *ENGINE.attaching(command.written, command.options, manifest, fallback).words]


@pytest.mark.parametrize(("alias", "flag"), VLLM.aliases.items())
def test_an_alias_means_what_we_say(actions, alias, flag):
    """argparse takes any start of a flag that is not ambiguous."""
    meant = [alias] if alias in actions else [each for each in actions if each.startswith(alias)]
    assert {actions[each].dest for each in meant} == {actions[flag].dest}


def test_we_know_every_spelling_of_the_flags_that_we_read(actions):
    read = {*VLLM.shaping, *VLLM.unsupported, *VLLM.aliases.values(), *server._CHOSEN_BY_KEEPER, *WATCHED}
    spellings = [
        (flag, each) for flag in sorted(read) if flag in actions for each in actions[flag].option_strings
    ]
    unknown = [each for flag, each in spellings if options(each).get(flag) is None]
    assert (sorted(read - actions.keys()), unknown) == ([], [])


def test_disable_is_the_opposite_of_enable(parser):
    words = "--enable-expert-parallel", "--disable-expert-parallel"
    assert parser.parse_args(["serve", "org/small", *words]).enable_expert_parallel is False
    assert options(*words).get(words[0]) == "false"


def test_the_port_and_the_modules_are_vllms(actions):
    assert actions["--port"].default == VLLM.port
    modules = [*VLLM.modules, ENGINE.forked_module(["vllm", "serve"])]
    assert [each for each in modules if not find_spec(each)] == []


@pytest.mark.parametrize(
    ("words", "sizes", "has_parallel_experts"),
    [
        ("-tp 2", (2, 1, 1), False),
        ("--tensor_parallel_size=2 -pp 2", (2, 2, 1), False),
        ("-tp 2 -dp 2 -ep", (2, 1, 2), True),
    ],
)
def test_parallel_sizes_reach_the_builder_and_the_engine_inherits_them(
    parser, tmp_path, words, sizes, has_parallel_experts
):
    assert options(*words.split()).ranks == sizes[0] * sizes[1] * sizes[2]
    for each in (builders_words(tmp_path, *words.split()), engines_words("org/small", cached=words.split())):
        got = parser.parse_args(each)
        assert (got.tensor_parallel_size, got.pipeline_parallel_size, got.data_parallel_size) == sizes
        assert (got.enable_expert_parallel, got.load_format) == (has_parallel_experts, "weightcache")


def test_a_builder_serves_on_its_own_socket_whatever_the_arguments_say(parser, tmp_path):
    got = parser.parse_args(builders_words(tmp_path, "--port=1", "--api-key=a", "--uds=/b", autotune=False))
    assert (got.uds, got.api_key, got.revision) == (str(tmp_path / "http"), None, "c" * 40)
    assert got.enable_flashinfer_autotune is False


@pytest.mark.parametrize("node_rank", [0, 1])
def test_builders_on_two_nodes_meet_at_the_leader(parser, tmp_path, node_rank):
    got = parser.parse_args(builders_words(tmp_path, "-tp=2", "-dp=2", nodes=2, node_rank=node_rank))
    assert (got.nnodes, got.node_rank, got.headless) == (2, node_rank, bool(node_rank))
    assert (got.master_addr, got.master_port) == ("127.0.0.2", 7483)
    assert (got.data_parallel_address, got.data_parallel_rpc_port) == ("127.0.0.2", 7484)


@pytest.mark.parametrize("word", ["-n=2", "-r=1", "--master_addr=a", "-dpa=a", "-dpl=1", "--revision=a"])
def test_the_keeper_refuses_a_flag_that_it_chooses_however_that_is_spelt(parser, word):
    assert vars(parser.parse_args(["serve", "org/small", word])) != vars(
        parser.parse_args(["serve", "org/small"])
    )
    with pytest.raises(SettingsError, match="the keeper chooses"):
        ENGINE.settle(options(word))


@pytest.mark.parametrize("fallback", [False, True])
def test_our_flags_win_over_a_config_file_and_over_another_loader(parser, tmp_path, fallback):
    (tmp_path / "config.yaml").write_text("tensor-parallel-size: 2\nport: 1234\nload-format: safetensors\n")
    written = "org/small", "--config", tmp_path / "config.yaml", '--model-loader-extra-config={"threads": 2}'
    got = parser.parse_args(engines_words(*written, cached=["-tp=2"], fallback=fallback))
    assert (got.tensor_parallel_size, got.port, got.load_format) == (2, 1234, "weightcache")
    assert got.model_loader_extra_config == ({"fallback": True} if fallback else {})


@pytest.mark.parametrize(("model", "quantization"), [("org/small", "fp8"), ("org/other", None)])
def test_a_fallback_never_loads_another_model_with_the_caches_flags(parser, model, quantization):
    assert (
        parser.parse_args(engines_words(model, cached=["-q=fp8"], fallback=True)).quantization == quantization
    )


@pytest.mark.parametrize(("written", "used"), [("weightcache", "auto"), ("safetensors", "safetensors")])
def test_with_no_keeper_a_fallback_keeps_any_loader_but_ours(parser, written, used):
    launch = ENGINE.loading(options("org/small", f"--load-format={written}"))
    assert parser.parse_args(["serve", *launch.words]).load_format == used
