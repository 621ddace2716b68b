"""Our tables of flags, held to the wheel's parsers and checks."""

import json

import pytest

from tests.support.wheel_nodes import (
    WHEEL_MARKS,
    column,
)
from tests.support.wheels import WheelError
from weightcache.errors import SettingsError
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import SGLANG
from weightcache.protocol.command_lines.options import Options
from weightcache_daemon.native.sglang import Sglang

pytestmark = WHEEL_MARKS


def field_of(table, flag):
    """As argparse finds it, which takes any start that is not ambiguous."""
    (field,) = (
        {table[flag]["field"]}
        if flag in table
        else {each["field"] for spelling, each in table.items() if spelling.startswith(flag)}
    )
    return field


def test_aliases_mean_what_we_say_and_none_is_missing(wheel):
    dialect, table = SGLANG, wheel.call("flags", "engine")
    for alias, flag in dialect.aliases.items():
        assert field_of(table, alias) == table[flag]["field"], alias
    read = {*dialect.shaping, *dialect.unsupported, *dialect.aliases.values(), "--model", "--revision"}
    for flag in read | {"--host", "--port", "--nnodes", "--node-rank", "--served-model-name"}:
        for spelling in table[flag]["spellings"]:
            assert Options.parse(dialect, [spelling]).get(flag) is not None, spelling


@pytest.mark.parametrize("role", ["daemon", "engine"])
def test_shaping_flags_have_the_defaults_that_we_say(wheel, node, role):
    table, parsed = wheel.call("flags", role), getattr(node(), role)()["parsed"]
    for flag, ours in SGLANG.shaping.items():
        default = table[flag]["default"]
        if default is None and ours:  # left for a later step to settle
            default = parsed[table[flag]["field"]]
        assert ours == ("" if default in (None, []) else json.dumps(default).strip('"')), flag


def test_the_keeper_owns_every_flag_that_it_sets(wheel, node):
    here = node("--tensor-parallel-size=2", "--data-parallel-size=1", nodes=2)
    ours = {word for word in here.daemon_words() if word.startswith("--")}
    for word in ours - {word for word in ours if word.partition("=")[0] in SGLANG.shaping}:
        with pytest.raises(SettingsError, match="the keeper chooses"):
            node(word)
    table = wheel.call("flags", "daemon")
    for start in Sglang.OWN_FLAGS:
        assert any(flag.startswith(start) for flag in table), start


# What SGLang compares with its daemon: by the flag that sets it, or else by what does.
KEYS = {
    "--tensor-parallel-size": "tp_size",
    "--pipeline-parallel-size": "pp_size",
    "--data-parallel-size": "dp_size",
    "--dtype": "dtype",
    "--expert-parallel-size": "ep_size",
    "--attn-dp-size": "attn_dp_size",
    "--attn-cp-size": "attn_cp_size moe_cp_size",
    "--dcp-size": "attn_dcp_size",
    "--moe-dp-size": "moe_dp_size",
    "--moe-dense-tp-size": "moe_dense_tp_size",
    "--enable-dp-lm-head": "enable_dp_lm_head",
    "--enable-fp32-lm-head": "enable_fp32_lm_head",
    "--quantization": "quant_method",
    "--ep-num-redundant-experts": "ep_num_redundant_experts",
    "--init-expert-location": "init_expert_location expert_placement",
    "--moe-a2a-backend": "moe_a2a_backend",
    "--moe-runner-backend": "moe_runner_backend flashinfer_cutedsl_swap_ab rocm_moe_weight_layout",
    "--fp4-gemm-backend": "fp4_gemm_runner_backend",
    "--fp8-gemm-backend": "fp8_gemm_runner_backend",
    "--bf16-gemm-backend": "bf16_gemm_backend",
    "--json-model-override-args": "hf_config_hash",
    "--model-impl": "model_class",
    "--base-gpu-id": "",  # these two choose the socket
    "--gpu-id-step": "",
    "the model": "checkpoint_id model_arch quant_config_hash quant_files_hash weight_files",
    "the rank": "tp_rank pp_rank moe_dp_rank moe_ep_rank",
    "the image": "platform device_capability torch_version code_versions snapshot_revision",
    "a variable": "pp_layer_partition",
    "what is refused": "role draft_model_idx enable_eplb",
}


def test_the_shaping_flags_cover_all_that_the_engine_compares(wheel):
    assert sorted(wheel.call("key_fields")) == sorted(" ".join(KEYS.values()).split())
    assert {flag for flag in KEYS if flag.startswith("--")} == SGLANG.shaping.keys()


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("--tp-size 2 --ep-size 2 --enable-eplb", "not supported together with --enable-eplb"),
        ("--speculative-algorithm NGRAM", "not supported together with speculative"),
        ("--elastic-ep-backend mooncake", "not supported together with elastic EP"),
        ("--quantization w8a8_int8", "not verified for CUDA IPC"),
    ],
)
def test_the_engine_refuses_what_we_refuse_for_it(node, words, text):
    assert list(matching.unsupported(Options.parse(SGLANG, words.split())))
    with pytest.raises(WheelError, match=text):
        node().attach(*words.split())


def test_sglangs_daemon_would_take_the_short_tp_for_a_rank(node):
    here = node()
    with pytest.raises(WheelError, match="one rank"):
        here.call("daemon", [*here.daemon_words(), "--tp", "2"])


def test_sglangs_daemon_would_load_one_copy_of_several(node):
    here = node()
    assert column(here.call("daemon", [*here.daemon_words(), "--dp-size=2"]), "gpu") == [0]
    with pytest.raises(SettingsError, match="loads one copy"):
        node("--dp-size=2")
