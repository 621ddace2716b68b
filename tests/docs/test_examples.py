"""The manual's Python and shell, run against real keepers. Tiny models stand in for those that it names."""

import json
import re
import shutil
from contextlib import ExitStack

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.docs.pages import find
from tests.docs.reader import Reader
from tests.support import models, tuning
from tests.support.engines import EngineError
from tests.support.hub import COMMIT, add_snapshot
from tests.support.pipelines import save_pipeline
from tests.support.processes import free_address, free_port
from tests.support.residency import Rig
from tools.sandbox import ROOT

IMPORTS = "from transformers import AutoModelForCausalLM; from tests.support.models import greedy"
IS_SHARED = "all(map(weightcache.attachment_of(model).holds, model.parameters()))"


def shows(**blocks):
    """Gives a test blocks, each named by its page and some of its words, and tells the accounting."""

    def decorate(test):
        test.shown = list(blocks.values())
        return pytest.mark.parametrize("shown", [blocks], ids=[""], indirect=True)(test)

    return decorate


@pytest.fixture
def shown(request):
    return {name: find(*key) for name, key in request.param.items()}


@pytest.fixture
def reader(tmp_path, socket_dir, no_ambient_settings):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    with ExitStack() as stack:
        yield Reader(tmp_path, socket_dir, stack)


def tokens_from_disk(folder):
    return models.greedy(transformers.AutoModelForCausalLM.from_pretrained(folder))


@shows(
    serve=("docs/engines.md", "weightcache status"),
    doctor=("docs/troubleshooting.md", "weightcache doctor"),
    load=("docs/engines.md", "from transformers import"),
    tensors=("docs/engines.md", "cache.tensors"),
    standby=("docs/engines.md", "await_turn()"),
    miss=("docs/concepts.md", "Wanted"),
    stream=("docs/engines.md", "stream.py"),
)
def test_one_model_on_one_machine(shown, reader, engine):
    folder = models.save_small_llama(add_snapshot(reader.folder / "hub", models.SMOLLM, "main", COMMIT))
    models.byte_tokenizer().save_pretrained(folder)
    other = shutil.copytree(folder, reader.folder / "models/llama")
    models.edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    install, *rest = shown["serve"].lines
    assert install.startswith("pip install")  # which the tests' own set-up has done
    reader.paste("\n".join(rest)).done()
    said = reader.paste(shown["doctor"].text).done()
    assert models.SMOLLM in said
    assert "mapping" in said

    python = engine("from tests.support.models import greedy")
    python.run(shown["load"].text)
    assert python.run(f"greedy(model), {IS_SHARED}") == [tokens_from_disk(folder), True]
    python.run(shown["tensors"].text)
    assert python.run("cache.tensors['lm_head.weight'].equal(model.lm_head.weight)")
    assert python.run("weights") == 0  # nothing is on a GPU
    python.run(f"NAME = name = {models.SMOLLM!r}; warm_up = greedy")

    reader.names |= {'"", 8000': '"127.0.0.1", 0'}
    python.run(reader.own(shown["standby"].text))
    assert python.run("listener.getsockname()[1]")

    with pytest.raises(EngineError) as raised:
        python.run(reader.own(shown["miss"].text))
    kind, differences = shown["miss"].text.partition("# ")[2].strip().split(" ... ")
    assert re.search(f"{kind}.*{re.escape(differences)}", str(raised.value))

    port = free_port()
    reader.names |= {"--warm-up": f"--warm-up --host 127.0.0.1 --port {port}", ":8000": f":{port}"}
    assert len(re.findall(r'\{"token": \d+', reader.paste(shown["stream"].text).done())) == 16


@shows(serve=("docs/engines.md", "--tensor-parallel"), load=("docs/engines.md", "DistributedConfig"))
def test_components_and_ranks(shown, reader, engine):
    target = models.save_small_llama(reader.folder / "models/llama-70b")
    models.save_small_llama(reader.folder / "models/llama-1b", seed=1)
    status = reader.paste(shown["serve"].text).ready()
    shards = [(each.key.component, each.key.rank) for each in status.shards]
    assert shards == [("model", 0), ("model", 1), ("draft", 0)]

    imports = f"{IMPORTS}; from transformers.distributed import DistributedConfig; NAME = {str(target)!r}"
    group = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo"
    )
    ranks = [engine(imports, {**group, "RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(2)]
    for rank in ranks:
        rank.begin(shown["load"].text + "greedy(model)")
    assert [rank.result() for rank in ranks] == [tokens_from_disk(target)] * 2


@shows(supervise=("docs/engines.md", "weightcache supervise"))
def test_supervising(shown, reader):
    models.save_small_llama(reader.folder / "models/llama")
    reader.write(
        "engine.py",
        "import signal, weightcache\n"
        "print('attached', weightcache.attach(timeout=300).traits.dtype, flush=True)\n"
        "signal.pause()",
    )
    assert "attached float16" in reader.paste(shown["supervise"].text).says("attached ")


@shows(run=("docs/engines.md", "my_package.engine"))
def test_running_a_script_or_a_module(shown, reader):
    reader.write("my_kernels.py", "")
    for name in ("engine.py", "my_package/engine.py"):
        reader.write(name, f"import sys; print({name!r}, sys.argv[1:], 'my_kernels' in sys.modules)")
    said = reader.paste(shown["run"].text).done()
    assert "engine.py ['--port', '8000'] False" in said
    assert "my_package/engine.py [] True" in said


MY_MODEL = """
import torch

class MyModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer = torch.nn.Linear(config["width"], 1, bias=False)
        self.layer.register_buffer("k_scale", torch.ones(1))

    def repack(self):
        self.layer.weight.data = self.layer.weight.data.flip(1)
"""


@shows(
    function=("docs/engines.md", "def build"),
    serve=("docs/engines.md", "engine.py:build"),
    attach=("docs/engines.md", "cache.assign"),
)
def test_a_custom_engine(shown, reader, engine):
    folder = reader.write("models/mine/config.json", json.dumps({"width": 3})).parent
    weights = {"layer.weight": torch.tensor([[1.0, 2, 3]]), "layer.k_scale": torch.ones(1)}
    save_file(weights, folder / "model.safetensors")
    reader.write("engine.py", shown["function"].text + MY_MODEL)
    python = engine(MY_MODEL)
    reader.paste(shown["serve"].text).ready()
    python.run(reader.own(shown["attach"].text) + "None")
    assert python.run("model.layer.weight.tolist(), model.layer.k_scale.mul_(2).item()") == [[[3, 2, 1]], 2]


@shows(warm=("docs/engines.md", "def warm"), attach=("docs/engines.md", "offload="))
def test_a_warm_up_function_and_the_host_tier(shown, reader, serve, engine, small_llama):
    """The CPU stands in for the GPU."""
    code = f"""import torch, weightcache
from transformers import AutoModelForCausalLM
{shown["warm"].text}
def only_the_model(request):
    if request.component == "model":
        warm(request)
        open({str(reader.folder / "warmed")!r}, "x").close()
"""
    vae = models.save_constant(reader.folder / "vae.safetensors", 3)
    python = engine(f"{IMPORTS}; from tests.support.host_tier import cpu_standing_in_for_gpu")
    function = f"{reader.write('warm.py', code)}:only_the_model"
    serve(small_llama, f"--component=vae={vae}", f"--warmup={function}").ready()
    assert (reader.folder / "warmed").exists()

    python.run(f"NAME = {str(small_llama)!r}; blank_vae = torch.nn.RMSNorm(4, device='meta')")
    python.run(f"with cpu_standing_in_for_gpu(): exec({shown['attach'].text!r})")
    assert python.run("greedy(model)") == tokens_from_disk(small_llama)
    assert python.run("weightcache.attachment_of(model).moved_bytes")
    assert python.run("vae(torch.ones(4)).tolist()") == pytest.approx([3] * 4)


@shows(serve=("docs/engines.md", "--tier auto"))
def test_a_pipeline_in_the_tier_auto(shown, reader):
    """With no GPU there is nothing to place, but the function warms up."""
    reader.names |= {"262144": 32 * 32, "147456": 16 * 16}  # pixels, as a CPU draws them
    status = reader.paste(shown["serve"].text, SD=str(save_pipeline(reader.folder / "sd"))).ready()
    assert [each.key.component for each in status.shards] == ["model", "text_encoder", "vae"]
    assert status.placement.reason == "Skipped"
    assert "Warming" in [each.stage for each in status.stage_times]


@shows(park=("docs/engines.md", "weightcache park"))
def test_parking_on_a_stand_in_gpu(shown, reader, serve, engine):
    Rig("stand-in", reader.folder, serve, engine).serve({"model": 1, "draft": 1}).ready()
    said = reader.paste(shown["park"].text).done()
    assert re.findall(r"(\w+) rank 0: now (\w+)", said) == [("draft", "parked"), ("draft", "awake")]


@shows(seed=("docs/security.md", "--seed-from"))
def test_seeding_with_a_stand_in_for_flashinfer(shown, reader, socket_dir):
    address, model = free_address(), tuning.save_layers(reader.folder / "model.safetensors", (16, 8))
    reader.names |= {"0.0.0.0:7480": address, "FIRST:7480": address, "MODEL": model}
    export, *keepers = shown["seed"].lines
    pem = reader.paste(f"{export}\nprintenv WEIGHTCACHE_TLS_PEM").done()
    reasons = []
    for machine, line in enumerate(keepers):
        env = tuning.stand_in(
            WEIGHTCACHE_TLS_PEM=pem,
            WEIGHTCACHE_SOCKET_DIR=f"{socket_dir}/{machine}",
            WEIGHTCACHE_CACHE_DIR=f"{reader.folder}/caches-{machine}",
        )
        status = reader.paste(line, **env).ready(env["WEIGHTCACHE_SOCKET_DIR"])
        reasons.append(tuning.verdicts(status)["Autotuned"][1])
    assert reasons == ["Tuned", "Seeded"]
