"""vLLM's own loading code for each format, as on an H100, against a model that was attached."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.support.models import edit_json
from tests.vllm.checkpoints import CASES, write_tensors
from weightcache.errors import InvalidModelError
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import MANIFEST_VERSION
from weightcache_daemon.builder.engine.ranks import Ranks

RANK = "tests.vllm.hopper_rank"
# An engine may differ from its builder in all that leaves the weights alone.
OTHER_ARGUMENTS = [
    "--enforce-eager",
    "--max-model-len=512",
    "--max-num-seqs=3",
    "--max-num-batched-tokens=640",
]


def in_a_rank(function, *arguments, method="forkserver"):
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([RANK])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(
            eval, f"__import__({RANK!r}, fromlist=['']).{function}(*given)", {"given": arguments}
        ).result()


@pytest.fixture
def builder(socket_dir):
    blank = pb.Manifest(version=MANIFEST_VERSION, transport="memfd", device="cpu")
    options = dict(writable=[], disk=dict(load_format="auto", model_loader_extra_config={}))
    Ranks(socket_dir / "ranks", [blank], options)
    return socket_dir / "ranks"


# One for each family of kernels, and for each way of building a model.
USUAL = {f"{name}-dense" for name in ("fp8-online", "fp8-kv", "fp8-block", "awq", "ct-int8", "nvfp4")}
USUAL |= {f"{name}-experts" for name in ("bf16", "fp8-tensor", "gptq", "mxfp4")} | {"mla", "eagle"}


@pytest.mark.parametrize(
    "case", [each if each in USUAL else pytest.param(each, marks=pytest.mark.long) for each in CASES]
)
def test_an_attached_model_is_the_one_from_disk(case, builder, tmp_path):
    arguments = CASES[case].make(folder := tmp_path / "model")
    for _ in ("load", "prove"):
        in_a_rank("start", builder, folder, arguments)
    loaded = in_a_rank("from_disk", folder, arguments + OTHER_ARGUMENTS)
    attached, private_bytes, unloaded = in_a_rank("attached", builder, folder, arguments + OTHER_ARGUMENTS)
    shared, unshared_bytes, held = in_a_rank("shared", builder, folder, arguments + OTHER_ARGUMENTS)

    for one, other in zip(loaded * 2, attached + shared, strict=True):
        differing = {
            path: (one.get(path), other.get(path)) for path in one | other if one.get(path) != other.get(path)
        }
        assert {path: pair for path, pair in differing.items() if path not in unloaded} == {}
    assert private_bytes < 16 << 10
    assert held < 0.5  # each model has two layers
    assert unshared_bytes == 0
    assert bool(unloaded) == (case == "eagle")


@pytest.mark.parametrize("case", ["awq-experts", "gptq-dense"])
def test_layers_that_vllm_lists_from_the_files_hit_in_any_order_and_without_the_files(
    case, builder, tmp_path
):
    arguments = CASES[case].make(tmp_path)
    for _ in ("load", "prove"):
        in_a_rank("start", builder, tmp_path, arguments)
    # A new interpreter orders its sets differently.
    differences, layers = in_a_rank("as_an_engine", builder, tmp_path, arguments, method="spawn")
    assert differences == []
    (tmp_path / "model.safetensors").unlink()
    assert in_a_rank("as_an_engine", builder, tmp_path, arguments) == ([], layers)


@pytest.mark.parametrize("head", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_model_whose_checkpoint_has_a_head_hits_without_the_files(head, builder, tmp_path):
    arguments = CASES["bf16-native-dense"].make(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    write_tensors(tmp_path / "model.safetensors", tensors | {"lm_head.weight": tensors[head].clone()})
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    for _ in ("load", "prove"):
        in_a_rank("start", builder, tmp_path, arguments)
    _, layers = in_a_rank("as_an_engine", builder, tmp_path, arguments)
    assert ("lm_head.weight" in layers) == (head == "lm_head.weight")
    (tmp_path / "model.safetensors").unlink()
    assert in_a_rank("as_an_engine", builder, tmp_path, arguments) == ([], layers)


def test_other_kernels_are_a_miss_after_which_the_model_can_still_be_loaded(builder, tmp_path):
    arguments = CASES["awq-dense"].make(tmp_path)
    for _ in ("load", "prove"):
        in_a_rank("start", builder, tmp_path, arguments)
    miss, loaded = in_a_rank("after_a_miss", builder, tmp_path, arguments)
    assert "MacheteLinearKernel" in miss
    assert "MarlinLinearKernel" in loaded


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("bf16-experts", "model.layers.1.mlp.experts.2.up_proj.weight"),
        ("awq-dense", "model.layers.1.self_attn.k_proj.qweight"),
        ("gptq-experts", "model.layers.1.mlp.experts.2.up_proj.qweight"),
        ("ct-int8-dense", "model.layers.0.mlp.down_proj.weight"),
        ("ct-nvfp4-dense", "model.layers.0.mlp.down_proj.weight_packed"),
        ("fp8-tensor-dense", "model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_a_weight_that_the_checkpoint_lacks_is_refused(case, lost, builder, tmp_path):
    arguments = CASES[case].make(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[lost]
    write_tensors(tmp_path / "model.safetensors", tensors)
    with pytest.raises(InvalidModelError, match=rf"no values, or NaN, for all or part of {lost[:14]}\."):
        in_a_rank("start", builder, tmp_path, arguments)
