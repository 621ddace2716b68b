"""Pods as people and other projects write them, in many of which admission cannot see vLLM's command."""

import copy
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import platforms
from tests.support.snapshots import daemon_spec, variables, wire
from tests.support.targets import admitted, following, written
from tests.unit.test_launch import FORK, SERVE, SGLANG, admit, owner, pod_with
from tests.unit.test_targets import daemon_for
from tools.sandbox import ROOT
from weightcache.engines.dialect import TRIPPED
from weightcache.engines.vllm.flags import VLLM
from weightcache_operator.pods.invocations import evaluated, words_of
from weightcache_operator.pods.parts import UnwirableError

HUB_CLAIM = {"name": "hub", "persistentVolumeClaim": {"claimName": "hub"}}
AT_ROOT = {"name": "hub", "mountPath": "/root/.cache"}


@pytest.fixture
def started(tmp_path):
    """Runs a script in an admitted container's environment. vLLM and the launcher only say their words."""
    (hook := tmp_path / "hook").mkdir()
    shutil.copy(ROOT / "deploy/image/sitecustomize.py", hook)
    for name, path in {"vllm": "vllm", "launcher": "weightcache_daemon.py"}.items():
        (tmp_path / path).write_text(f"#!{sys.executable}\nimport sys; print({name!r}, *sys.argv[1:])\n")
        (tmp_path / path).chmod(0o755)

    def start(container, script):
        env = {name: value for name, value in variables(container).items() if value}
        env |= {"PYTHONPATH": f"{hook}:{tmp_path}", "PATH": f"{tmp_path}:{os.defpath}", "P": sys.executable}
        said = subprocess.check_output(["sh", "-c", script], env=env, text=True)
        return said.replace(f"{tmp_path}/", "").replace(sys.executable, "python").strip()

    return start


@pytest.mark.parametrize(
    ("annotations", "script", "expected"),
    [
        ({}, "vllm serve m --port 1", "launcher launch -- vllm serve m --port 1"),
        (FORK, 'eval "exec vllm serve m"', "launcher run --restart=always -- vllm serve m"),
        (
            {},
            "$P -u -m vllm.entrypoints.openai.api_server --model m",
            "launcher launch -- python -m vllm.entrypoints.openai.api_server --model m",
        ),
        ({}, "vllm --version; vllm serve --help=all", "vllm --version\nvllm serve --help=all"),
        ({}, "$P -c 'print(1)' vllm serve; echo 'print(2)' | $P", "1\n2"),
    ],
)
def test_a_real_python_hands_only_the_engines_command_to_the_launcher(started, annotations, script, expected):
    container = admit(pod_with(annotations, command=["/start.sh"]))
    assert (words_of(container), started(container, script)) == (["/start.sh"], expected)


@pytest.mark.parametrize(
    "written_as",
    [
        {"image": "mirror/engine:1", "args": ["org/llama"]},
        {"image": "acme/with-entrypoint:1"},
        {"command": ["sh", "-c"], "args": ["python3 -m dynamo.vllm --model org/llama"]},
        {"command": ["bash", "-lc", "--"], "args": ["ulimit -n 65536; ray start --block --num-gpus=1"]},
    ],
)
def test_a_pod_that_hides_vllm_is_taken_as_it_is_and_only_its_engine_is_changed(written_as):
    pod = pod_with(resources=platforms.GPU, **written_as)
    pod["spec"]["containers"].append(proxy := {"name": "proxy", "image": "envoy"})
    container = admit(pod)
    assert (words_of(container), "startupProbe" in container) == (words_of(written_as), False)
    assert variables(container)["VLLM_ENABLE_V1_MULTIPROCESSING"] == TRIPPED
    assert ["vllm", "serve"] in json.loads(variables(container)["WEIGHTCACHE_INTERCEPT"])["starts"]
    assert variables(proxy).keys().isdisjoint({"WEIGHTCACHE_INTERCEPT", "VLLM_ENABLE_V1_MULTIPROCESSING"})


@pytest.mark.parametrize("mode", ["fork", "standby"])
def test_a_copy_of_such_a_pod_is_left_alone(mode):
    admit(pod := pod_with({"run": mode}, command=["/start.sh"]))
    once = copy.deepcopy(pod)
    assert (wire(pod, owner()), pod) == ([], once)


def test_a_pod_that_shows_another_engine_is_not_taken_for_one_that_hides_vllm():
    with pytest.raises(UnwirableError, match="no container's command shows `vllm serve`"):
        admit(pod_with(command=SGLANG))


def test_a_liveness_probe_does_not_end_a_hidden_engines_wait_for_its_daemon():
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 5, "failureThreshold": 3}
    container = admit(pod_with(command=["/start.sh"], livenessProbe=probe))
    assert (container["startupProbe"], container["livenessProbe"]) == (
        probe | {"failureThreshold": 1440},
        probe,
    )


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        ('eval "vllm serve org/llama $MORE"', "org/llama -q fp8"),
        ('eval "vllm serve org/llama $@"', "org/llama -tp 2"),
        ('MORE=; eval "vllm serve org/llama -tp 1 $MORE"', "org/llama -tp 1"),
        ('eval "vllm serve $UNSET -tp $SIZE"', "$UNSET -tp $SIZE"),
    ],
)
def test_arguments_are_read_behind_eval_as_far_as_the_pod_shows_them(script, seen):
    env = [{"name": "MORE", "value": "-q fp8"}]
    (found,) = evaluated({"command": ["sh", "-c", script, "--"], "args": ["-tp", "2"], "env": env}, VLLM)
    assert found.words == seen.split()


def test_what_no_cache_could_serve_is_refused_behind_eval():
    with pytest.raises(UnwirableError, match="does not support --enable-sleep-mode"):
        admit(pod_with(command=["sh", "-c", 'eval "vllm serve org/llama --enable-sleep-mode"']))


@pytest.mark.parametrize(
    ("platform", "model", "flags", "mounted"),
    [
        (platforms.kserve, "/mnt/models", "--max-model-len 8192 --tensor-parallel-size=1", "/mnt/models"),
        (
            platforms.inference_service,
            "/mnt/models",
            "--max-model-len=8192 --tensor-parallel-size=1",
            "/mnt/models",
        ),
        (
            platforms.production_stack,
            "hf://Qwen/Qwen3-8B",
            "--max-model-len 8192 --tensor-parallel-size=1",
            "/data",
        ),
        (
            platforms.llm_d,
            "hf://Qwen/Qwen3-8B",
            "--max-model-len=8192 --tensor-parallel-size=1",
            "/model-cache",
        ),
    ],
)
def test_each_platforms_example_gets_a_daemon_with_its_model_flags_and_user(platform, model, flags, mounted):
    template = platform()
    assert template["metadata"]["labels"] == {"weightcache.io/cache": "auto"}
    (engine,) = template["spec"]["containers"]
    pod, keeper, settings = daemon_for(written(spec=template["spec"]))
    assert (settings.engine, settings.model, keeper["image"]) == ("vllm", model, engine["image"])
    assert " ".join(settings.engine_args).endswith(flags)
    assert keeper.get("securityContext", {}) == engine.get("securityContext", {})
    assert variables(engine).items() <= variables(keeper).items()
    assert mounted in [each["mountPath"] for each in keeper["volumeMounts"]]
    assert "proxy" not in [each["name"] for each in pod["initContainers"]]


@pytest.mark.parametrize(
    "args", [["org/llama", "-q=fp8"], ["--model", "org/llama", "-q=fp8"], [*SERVE[1:], "-q=fp8"]]
)
def test_a_mirrored_image_with_arguments_alone_is_followed_and_keeps_its_entrypoint(args):
    _, keeper, settings = daemon_for(body := written(image="mirror/engine:1", args=args))
    assert (settings.model, settings.engine_args[0], keeper["image"]) == (
        "hf://org/llama",
        "-q=fp8",
        "mirror/engine:1",
    )
    assert words_of(body["spec"]["containers"][0]) == args
    assert variables(keeper).keys().isdisjoint({"WEIGHTCACHE_INTERCEPT", "VLLM_ENABLE_V1_MULTIPROCESSING"})


def test_arguments_are_not_taken_for_vllms_where_they_name_no_model_or_the_spec_does():
    with pytest.raises(UnwirableError, match=r"a model and an engine\.name"):
        admitted(written(image="acme/own:1", args=["start", "--own"]))
    given = following(model="hf://org/llama", engine={"name": "vllm"})
    *_, settings = daemon_for(written(image="acme/own:1", args=["org/llama", "--own"]), given)
    assert (settings.engine, settings.engine_args) == ("vllm", ())


@pytest.mark.parametrize(
    ("spec", "is_told"),
    [
        ({}, True),
        ({"hub": {"downloadClaim": "own"}}, False),
        ({"podTemplate": {"volumes": [HUB_CLAIM]}}, False),
    ],
)
def test_a_pod_is_told_when_the_daemon_does_not_use_its_claim_of_downloads(spec, is_told):
    pod, of = pod_with(command=SERVE, volumeMounts=[AT_ROOT]), owner(**spec)
    pod["spec"]["volumes"] = [copy.deepcopy(HUB_CLAIM)]
    assert ["not to the claim hub" in each for each in wire(pod, of)] == [True] * is_told


@pytest.mark.parametrize(("uid", "home"), [(0, None), (7, "/var/cache/weightcache")])
def test_a_daemon_that_runs_as_root_keeps_its_home_where_a_volume_is_in_that(uid, home):
    template = {"volumes": [HUB_CLAIM], "volumeMounts": [AT_ROOT], "securityContext": {"runAsUser": uid}}
    (keeper,) = daemon_spec(owner(podTemplate=template))["containers"]
    assert variables(keeper).get("HOME") == home
