"""The Compose example with no Docker engine: Compose reads it, and stand-in containers run what it says."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers

from tests.install.containers import Container
from tests.install.environments import ENGINE_EXTRAS
from tests.support.hub import COMMIT, add_snapshot
from tests.support.models import byte_tokenizer
from tools.sandbox import ROOT, programs

EXAMPLE = ROOT / "deploy/compose"
DOCKERFILE = (EXAMPLE / "Dockerfile").read_text()
MODEL = "tests/small"


def services(*files, **variables):
    flags = [f"--file={EXAMPLE / name}" for name in ("compose.yaml", *files)]
    command = [programs.find("docker-compose"), *flags, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=variables))["services"]


def test_both_services_reserve_one_gpu_unless_there_is_none():
    with_gpu, without = services(GPU="3"), services("no-gpu.yaml")
    for name in ("daemon", "engine"):
        (device,) = with_gpu[name].pop("deploy")["resources"]["reservations"]["devices"]
        assert (device["device_ids"], device["capabilities"]) == (["3"], ["gpu"])
    assert without == with_gpu


def test_they_share_only_the_socket_volume_and_the_engine_waits_for_health():
    found = services()
    daemon, engine = ({at["source"] for at in found[name]["volumes"]} for name in ("daemon", "engine"))
    assert daemon & engine == {"sockets"}
    assert not {"ipc", "pid", "network_mode", "privileged"} & {*found["daemon"], *found["engine"]}
    assert found["engine"]["depends_on"]["daemon"]["condition"] == "service_healthy"


def test_the_image_is_built_from_files_that_exist_with_the_extras_that_are_tested():
    for service in services().values():
        context = Path(service["build"]["context"])
        assert context / service["build"]["dockerfile"] == EXAMPLE / "Dockerfile"
        sources = " ".join(re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.M)).split()
        assert "pyproject.toml" in sources
        assert [source for source in sources if not any(context.glob(source))] == []
    assert f"[{ENGINE_EXTRAS}]" in DOCKERFILE


def download(hub, model, weights):
    """In place of the hub, which these containers cannot reach."""
    left_out = None if weights else shutil.ignore_patterns("*.safetensors")
    snapshot = shutil.copytree(model, add_snapshot(hub, MODEL, "main", COMMIT), ignore=left_out)
    byte_tokenizer().save_pretrained(snapshot)
    subprocess.run(["chmod", "-R", "a+rX", snapshot.parents[1]], check=True)


@pytest.fixture
def up(from_wheel, small_llama, tmp_path):
    """Starts a service with its own command, environment, user and volumes."""
    uid, gid, made = re.search(r"^RUN install -d -o (\d+) -g (\d+) (.*)$", DOCKERFILE, re.M).groups()
    # The containers cannot write bytecode, so each would compile torch again.
    from_wheel.run("python", "-c", "import transformers.models.llama.modeling_llama")
    roots = (tmp_path / f"root-{number}" for number in itertools.count())

    def start(service):
        root, env = next(roots), service["environment"]
        volumes = {target: tmp_path / f"{root.name}-{Path(target).name}" for target in made.split()}
        volumes |= {at["target"]: tmp_path / at["source"] for at in service["volumes"]}
        for target, folder in volumes.items():
            if not folder.exists():
                folder.mkdir()
                if target in made.split():
                    os.chown(folder, int(uid), int(gid))
                if target == env["HF_HUB_CACHE"]:
                    download(folder, small_llama, weights="serve" in service["command"])
        container = Container(
            root,
            from_wheel,
            service["command"],
            user=service["user"],
            env={name: value for name, value in env.items() if value} | {"HF_HUB_OFFLINE": "1"},
            files={"/app": ROOT / "deploy/examples/engine"},
            volumes=volumes,
        )
        return stack.enter_context(container)

    with ExitStack() as stack:
        yield start


def tokens_from_disk(model, prompt):
    inputs = byte_tokenizer()(prompt, return_tensors="pt")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    return loaded.generate(**inputs, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0, -32:].tolist()


@pytest.mark.usefixtures("as_root")
def test_an_engine_with_no_weight_file_answers_and_so_does_its_successor(up, small_llama):
    found = services("no-gpu.yaml", MODEL=MODEL)
    form, *health = found["daemon"]["healthcheck"]["test"]
    (port,) = found["engine"]["ports"]
    assert form == "CMD"

    def answering_engine():
        engine = up(found["engine"])
        answer = json.loads(engine.get(port["target"], "/generate?prompt=Hi"))
        assert answer["tokens"] == tokens_from_disk(small_llama, "Hi")
        assert answer["shared_weights"] == answer["weights"]
        return engine

    daemon = up(found["daemon"])
    daemon.execute("weightcache", "status", "--wait=300")
    assert daemon.execute(*health).returncode == 0
    answering_engine().stop(signal.SIGKILL)
    successor = answering_engine()

    assert daemon.stop(signal.SIGTERM) == 0
    assert successor.execute(*health).returncode == 1
    assert successor.stop(signal.SIGTERM) == 0
