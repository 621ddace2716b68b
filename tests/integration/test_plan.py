"""`weightcache plan`, through its command line."""

import json
import os
import shutil

import pytest
import torch

from tests.support.hub import COMMIT, add_snapshot, stand_in_hub
from tests.support.models import edit_json, save_sparse
from tests.support.processes import assert_one_line_failure, cli, run_engine

GIB = 1 << 30


@pytest.fixture(autouse=True)
def no_real_hub(no_ambient_settings, tmp_path):
    os.environ.update(HF_HOME=str(tmp_path / "hf"), HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")


@pytest.fixture
def pipeline(tmp_path):
    """The arguments for components of 12, 7 and 1 GiB."""
    for name, size in {"model": 12, "encoder": 7, "decoder": 1}.items():
        save_sparse(tmp_path / f"{name}.safetensors", {"weight": (size, GIB // 2)})
    others = [f"--component={name}={tmp_path / name}.safetensors" for name in ("encoder", "decoder")]
    return [tmp_path / "model.safetensors", *others]


@pytest.fixture
def hub(no_real_hub, tmp_path):
    with stand_in_hub(tmp_path) as offer:
        yield offer


def plan(*arguments, gpu="24GiB"):
    return cli("plan", *arguments, "--gpu-memory", gpu)


def planned(*arguments, **options):
    done = plan(*arguments, "--json", **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def size_of(*arguments):
    return planned(*arguments)["components"][0]["bytes_per_rank"]


def test_a_size_as_stored_is_exactly_the_keepers(serve, assorted_file):
    (found,) = planned(assorted_file)["components"]
    (shard,) = serve(assorted_file).ready().status().shards
    assert (found["bytes_per_rank"], found["estimated"]) == (shard.resident_bytes, False)


def test_the_configs_dtype_counts_as_a_cast(small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "llama")
    edit_json(folder / "config.json", dtype="float16")
    assert size_of(folder) == size_of(small_llama, "--dtype", "float16") < size_of(small_llama)


def test_the_text_shows_what_auto_promotes(pipeline):
    done = plan(*pipeline, "--tier=encoder=auto", "--tier=decoder=auto", "--peak", "3GiB")
    assert done.returncode == 0
    assert done.stdout.splitlines()[:11] == [
        "COMPONENT  PER RANK  RANKS  TIER  PLACEMENT",
        "model      12.0GiB   1      GPU   GPU",
        "encoder    7.0GiB    1      Auto  Host",
        "decoder    1.0GiB    1      Auto  GPU",
        "",
        "GPU memory:  24.0GiB",
        "Weights:     13.0GiB",
        "Peak:        3.0GiB",
        "Reserve:     4.0GiB",
        "Left:        4.0GiB",
        "Host memory: 7.0GiB; 8.0GiB while starting; 20.0GiB if all is parked",
    ]
    assert "No activations are counted" not in done.stdout


@pytest.mark.parametrize("peak", ["0", "0B", "0.0GiB"])
def test_a_peak_of_nothing_is_counted_as_that(pipeline, peak):
    found = planned(*pipeline, "--peak", peak)
    assert (found["gpu"]["peak_bytes"], found["notes"]) == (0, [])


def test_the_json_with_no_peak_and_an_explicit_host_tier(pipeline):
    found = planned(*pipeline, "--tier=encoder=auto", "--tier=decoder=host")
    assert list(found) == ["fits", "components", "gpu", "host", "notes"]
    assert found["components"][0] == dict(
        name="model",
        model=str(pipeline[0]),
        ranks=1,
        bytes_per_rank=12 * GIB,
        estimated=False,
        tier="GPU",
        placement="GPU",
    )
    assert [each["placement"] for each in found["components"]] == ["GPU", "GPU", "Host"]
    assert found["gpu"] == dict(
        capacity_bytes=24 * GIB,
        weights_bytes=19 * GIB,
        peak_bytes=None,
        reserve_bytes=4 * GIB,
        left_bytes=GIB,
    )
    assert found["host"] == dict(placed_bytes=GIB, starting_bytes=8 * GIB, parked_bytes=20 * GIB)
    assert found["notes"][0].startswith("No activations are counted: serve measures")


def test_host_memory_counts_every_rank(small_llama):
    found = planned(small_llama, "--tensor-parallel", 2, "--tier", "host")
    assert found["host"]["placed_bytes"] == 2 * found["components"][0]["bytes_per_rank"]
    assert found["gpu"]["weights_bytes"] == 0


def test_explicit_components_may_take_the_reserve(pipeline):
    done = plan(*pipeline, gpu="20GiB")
    assert done.returncode == 0
    assert "nothing, and 4.0GiB of the reserve is taken" in done.stdout


@pytest.mark.parametrize(
    ("gpu", "flags", "text", "parking_helps"),
    [
        ("16GiB", [], "model and encoder and decoder need 20.0GiB on a GPU that has 16.0GiB", True),
        ("11GiB", [], "9.0GiB too little", False),
        ("24GiB", ["--peak=5GiB"], "beside a peak of 5.0GiB", True),
        ("24GiB", ["--peak=13GiB"], "beside a peak of 13.0GiB", False),
        ("24GiB", ["--peak=25GiB"], "--peak is 25.0GiB and the GPU has 24.0GiB", False),
    ],
)
def test_what_does_not_fit_fails_and_is_still_shown(pipeline, gpu, flags, text, parking_helps):
    done = plan(*pipeline, *flags, "--json", gpu=gpu)
    assert_one_line_failure(done, "OutOfMemory", text)
    assert ("--parking" in done.stderr) == parking_helps
    assert json.loads(done.stdout)["fits"] is False


def test_a_quantized_model_is_only_served_as_stored_and_never_promoted(small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "llama")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert_one_line_failure(plan(folder), "InvalidModel", "is quantized")
    found = planned(folder, "--engine", "safetensors", "--tier", "auto")
    assert found["components"][0]["placement"] == "Host"
    assert "quantized" in found["notes"][0]
    found = planned(small_llama, "--tier=auto", f"--component=other={folder}", "--engine=other=safetensors")
    assert found["components"][0]["placement"] == "Host"
    assert "Auto promotes nothing, as other is quantized." in found["notes"]


def test_it_reads_no_weights_and_imports_no_torch(pipeline, small_llama):
    code = """
        import json, sys
        from weightcache_daemon.cli.main import main
        code = main(["plan", *sys.argv[1:]])
        print(json.dumps([code, "torch" in sys.modules, int(open("/proc/self/io").read().split()[1])]))
    """
    flags = [f"--component=llama={small_llama}", "--gpu-memory=24GiB"]
    code, has_torch, read_bytes = run_engine(code, *pipeline, *flags)
    assert (code, has_torch) == (0, False)
    assert read_bytes < GIB // 4


def test_a_hub_name_uses_the_local_snapshot(small_llama, tmp_path):
    snapshot = shutil.copytree(small_llama, add_snapshot(tmp_path / "hub", "team/model", "main", COMMIT))
    repository = snapshot.parents[1]
    assert size_of("team/model") == size_of(repository) == size_of(small_llama)


@pytest.mark.parametrize("files", [["model"], ["part-1-of-2", "part-2-of-2"]], ids=["single", "indexed"])
def test_only_headers_are_fetched_from_the_hub(hub, tmp_path, files):
    listed = {f"{name}.weight": f"{name}.safetensors" for name in files}
    for tensor, file in {**listed, "stray": "consolidated.safetensors"}.items():
        save_sparse(hub.folder / file, {tensor: (2048, 2048)}, "F32")
    if len(files) > 1:
        (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    (hub.folder / "config.json").write_text('{"model_type": "llama", "dtype": "bfloat16"}')
    assert size_of("hf://team/model@main") == size_of(hub.folder) == len(files) * 2048 * 2048 * 2
    assert hub.sent < 1 << 20
    assert not list(tmp_path.glob("hub/models--*"))


def test_the_weights_that_a_hub_models_config_names_are_the_ones_planned(hub):
    save_sparse(hub.folder / "model.safetensors", {"weight": (2048, 2048)}, "F32")
    save_sparse(hub.folder / "small.safetensors", {"weight": (1024, 1024)}, "F32")
    config = {"model_type": "llama", "dtype": "bfloat16", "transformers_weights": "small.safetensors"}
    (hub.folder / "config.json").write_text(json.dumps(config))
    assert size_of("team/model") == size_of(hub.folder) == 1024 * 1024 * 2


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_subfolder_and_a_variant_choose_the_files(hub, is_indexed):
    (inner := hub.folder / "more").mkdir()
    chosen = "part.fp16" if is_indexed else "model.fp16"
    for file, size in {"model.fp16": 1024, "more/model": 2048, f"more/{chosen}": 4096}.items():
        save_sparse(hub.folder / f"{file}.safetensors", {"weight": (size,)})
    if is_indexed:
        index = {"weight_map": {"weight": f"{chosen}.safetensors"}}
        (inner / "model.safetensors.index.fp16.json").write_text(json.dumps(index))
    for model in (hub.folder, "team/model"):
        assert size_of(model, "--subfolder=more", "--variant=fp16") == 4096 * 2
        assert_one_line_failure(plan(model, "--variant=bf16"), "ModelNotFound", "of the variant 'bf16'")


def test_hub_models_that_cannot_be_planned(hub):
    assert_one_line_failure(plan("nobody/nothing"), "ModelNotFound", "the hub does not offer it")
    assert_one_line_failure(plan("team/model"), "ModelNotFound", "has no .safetensors weights")
    for name in ("full", "half"):
        save_sparse(hub.folder / f"{name}.safetensors", {"weight": (4,)})
    assert_one_line_failure(plan("team/model"), "InvalidModel", "holds a tensor in two files")


def test_models_that_cannot_be_read(tmp_path):
    path = tmp_path / "model.safetensors"
    assert_one_line_failure(plan("team/model"), "DownloadFailed", "could not be downloaded")
    assert_one_line_failure(plan(path), "ModelNotFound", "check the path")
    save_sparse(path, {"weight": (1024,)})
    os.truncate(path, 1000)
    assert_one_line_failure(plan(path), "InvalidModel", "is truncated")


@pytest.mark.parametrize(
    ("flag", "reason", "text"),
    [
        ("--tier=disk", "InvalidSettings", "--tier takes gpu, host or auto"),
        ("--tier=draft=host", "InvalidSettings", "no --component names"),
        ("--dtype=float16", "InvalidSettings", "is served as stored"),
        ("--tensor-parallel=2", "InvalidSettings", "is served as stored"),
        ("--device=cpu", "InvalidSettings", "a plan is for a GPU"),
        ("--transport=memfd", "InvalidSettings", "a plan is for a GPU"),
        ("--engine=transformers", "InvalidModel", "has no config.json"),
    ],
)
def test_bad_flags(assorted_file, flag, reason, text):
    assert_one_line_failure(plan(assorted_file, flag), reason, text)


@pytest.mark.parametrize("flag", ["--gpu-memory=lots", "--gpu-memory=0", "--peak=-1GiB"])
def test_bad_sizes(assorted_file, flag):
    done = plan(assorted_file, flag)
    assert done.returncode == 2
    assert f"argument {flag.partition('=')[0]}: invalid size" in done.stderr


def test_with_no_gpu_its_size_must_be_given(assorted_file):
    done = cli("plan", assorted_file, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert_one_line_failure(done, "NoGPU", "--gpu-memory 24GiB")


@pytest.mark.gpu
def test_the_default_is_the_first_gpu(assorted_file):
    found = json.loads(cli("plan", assorted_file, "--json").stdout)
    assert found["gpu"]["capacity_bytes"] == torch.cuda.get_device_properties(0).total_memory
