"""What admission does to pods that run vLLM or SGLang."""

import copy
import json
import shlex
import subprocess

import pytest

from tests.support.snapshots import (
    NOW,
    cache,
    daemon_spec,
    engine_body,
    parsed,
    settings_of,
    variables,
    wire,
    wiring_of,
)
from weightcache.engines.dialect import TRIPPED
from weightcache_daemon.cli.components import settings_from
from weightcache_daemon.cli.main import build_parser
from weightcache_operator.api.spec import Access
from weightcache_operator.api.status import Resolved, Status
from weightcache_operator.pods.daemon import daemon_pod
from weightcache_operator.pods.engine import inject
from weightcache_operator.pods.invocations import words_of
from weightcache_operator.pods.parts import UnwirableError

LAUNCH = ["python3", "-m", "weightcache_daemon", "launch", "--"]
RUN = [*LAUNCH[:3], "run", "--restart=always", "--"]
FORK = {"run": "fork"}
SERVE = ["vllm", "serve", "org/llama"]
SGLANG = ["python3", "-u", "-m", "sglang.launch_server", "--model-path", "org/llama"]


def owner(name="vllm", args=(), **spec):
    made = cache(engine={"name": name, "image": "vllm/vllm-openai:1", "args": [*args]}, **{"gpus": 1, **spec})
    resolved = Resolved(placement=made.spec.placement)
    return made.model_copy(update={"status": Status(observed_generation=3, resolved=resolved)})


def pod_with(annotations=None, **container):
    pod = engine_body("a")
    pod["metadata"]["annotations"] = {f"weightcache.io/{k}": v for k, v in (annotations or {}).items()}
    pod["spec"]["containers"][0] |= {"image": "vllm/vllm-openai:2", **copy.deepcopy(container)}
    return pod


def admit(pod, of=None, access=None):
    wire(pod, of or owner(), access)
    return pod["spec"]["containers"][0]


def probed_port(container):
    port = container["startupProbe"]["tcpSocket"]["port"]
    assert {"name": "WEIGHTCACHE_STARTED_PORT", "value": str(port)} in container["env"]
    return port


@pytest.mark.parametrize(
    ("name", "written", "before", "after"),
    [
        ("vllm", {"command": SERVE}, [], SERVE),
        ("vllm", {"command": ["vllm"], "args": SERVE[1:]}, [], SERVE),
        ("vllm", {"args": ["org/llama"]}, [], SERVE),
        ("vllm", {"args": ["--model=org/llama"]}, [], ["vllm", "serve", "--model=org/llama"]),
        ("vllm", {"args": SERVE[1:]}, [], SERVE),
        ("vllm", {"command": ["tini", "--"], "args": SERVE}, ["tini", "--"], SERVE),
        ("sglang", {"command": SGLANG}, [], SGLANG),
        ("sglang", {"args": SGLANG}, [], SGLANG),
    ],
)
def test_the_launcher_goes_right_before_the_engine_and_only_once(name, written, before, after):
    pod = pod_with(**written)
    container = admit(pod, owner(name))
    assert words_of(container) == [*before, *LAUNCH, *after]
    assert probed_port(container) == 7470
    once = copy.deepcopy(pod)
    admit(pod, owner(name))
    assert pod == once


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve org/llama --port=1",
        "exec vllm serve 'org/llama' \\\n  --port=1",
        "set -e; M=org/llama\n# vllm serve other\necho vllm serve >&2 && A=b vllm serve $M --port=1 | cat",
        'if true; then\n  (vllm serve "org/llama" --port=$(echo 1) 2>/dev/null) & wait\nfi',
    ],
)
@pytest.mark.parametrize(("annotations", "prefix"), [({}, LAUNCH), (FORK, RUN)])
def test_a_real_shell_runs_the_launcher_where_it_would_have_run_the_engine(
    tmp_path, script, annotations, prefix
):
    echo = tmp_path / "python3"
    echo.write_text('#!/bin/sh\necho python3 "$@"\n')
    echo.chmod(0o755)
    container = admit(pod_with(annotations, command=["/bin/sh", "-ec"], args=[script]))
    done = subprocess.run(
        words_of(container), env={"PATH": f"{tmp_path}:/usr/bin"}, capture_output=True, text=True
    )
    assert shlex.split(done.stdout) == [*prefix, *SERVE, "--port=1"]


def test_each_branch_of_a_script_gets_it():
    script = "if [ $R = 0 ]; then vllm serve org/llama; else vllm serve org/llama --headless; fi"
    (rewritten,) = admit(pod_with(command=["bash", "-c"], args=[script]))["args"]
    assert rewritten == script.replace("vllm serve", f"{shlex.join(LAUNCH)} vllm serve")


@pytest.mark.parametrize(("annotations", "prefix"), [({}, LAUNCH), (FORK, RUN)])
def test_an_sglang_script_is_taken_as_it_is_and_cannot_load_from_disk_unnoticed(annotations, prefix):
    container = admit(pod_with(annotations, command=["/start.sh"]), owner("sglang"))
    assert (words_of(container), variables(container)["SGLANG_SORT_WEIGHT_FILES"]) == (["/start.sh"], TRIPPED)
    assert json.loads(variables(container)["WEIGHTCACHE_INTERCEPT"]) == {
        "starts": [["sglang", "serve"], ["-m", "sglang.launch_server"]],
        "through": " ".join(prefix[1:]),
    }


def test_sglangs_arguments_are_read_behind_eval():
    with pytest.raises(UnwirableError, match="use --attn-dp-size"):
        admit(pod_with(command=["sh", "-c", 'eval "sglang serve m --enable-dp-attention"']), owner("sglang"))


@pytest.mark.parametrize(
    "written", [{"command": SERVE}, {"args": ["org/llama"]}, {"command": ["sh", "-c", 'eval "vllm serve m"']}]
)
def test_a_vllm_pod_is_not_taken_for_one_that_hides_sglang(written):
    with pytest.raises(UnwirableError, match="runs vLLM: name a cache whose engine is vllm"):
        admit(pod_with(**written), owner("sglang"))


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_script_that_launches_by_itself_is_only_probed(name):
    container = admit(pod_with({"launch": "manual"}, command=["/start.sh"]), owner(name))
    assert (words_of(container), probed_port(container)) == (["/start.sh"], 7470)
    assert "WEIGHTCACHE_INTERCEPT" not in [each["name"] for each in container["env"]]


def test_another_images_entrypoint_is_never_guessed():
    of = cache(engine={"name": "vllm", "image": "acme/own:1"}, gpus=1)
    pod = pod_with(image="acme/own:1", args=["org/other"])
    assert words_of(admit(pod, of)) == ["org/other"]


@pytest.mark.parametrize("launcher", ["launch", "run"])
def test_a_launcher_of_the_users_own_is_kept_and_probed(launcher):
    command = ["weightcache", launcher, "--fallback", "--", *SERVE]
    container = admit(pod_with(command=command))
    assert (words_of(container), probed_port(container)) == (command, 7470)


def test_pods_on_the_nodes_network_do_not_all_take_one_port():
    pods = [pod_with(command=SERVE) for _ in range(5)]
    for pod in pods:
        pod["spec"]["hostNetwork"] = True
    assert len({probed_port(admit(pod)) for pod in pods}) > 1


@pytest.mark.parametrize(("name", "command"), [("vllm", SERVE), ("sglang", SGLANG)])
def test_an_engine_keeps_its_own_user(name, command):
    assert "runAsUser" not in admit(pod_with(command=command), owner(name)).get("securityContext", {})
    container = admit(pod_with(command=command, securityContext={"runAsUser": 7}), owner(name))
    assert container["securityContext"] == {"runAsUser": 7}


@pytest.mark.parametrize(
    ("name", "command", "why"),
    [
        ("vllm", [*SERVE, "--enable-sleep-mode"], "does not support --enable-sleep-mode"),
        ("sglang", [*SGLANG, "--enable-dp-attention"], "use --attn-dp-size"),
    ],
)
def test_what_no_cache_could_serve_is_refused(name, command, why):
    with pytest.raises(UnwirableError, match=why):
        admit(pod_with(command=command), owner(name))


@pytest.mark.parametrize("context", [{}, {"runAsUser": 0}, {"runAsUser": 1234}])
def test_vllm_keeps_its_user_its_home_and_its_own_mount_of_the_model(context):
    own = {"name": "own", "mountPath": "/root/models"}
    pod = pod_with(args=["/root/models/llama"], securityContext=context, volumeMounts=[own])
    pod["spec"]["volumes"] = [{"name": "own", "persistentVolumeClaim": {"claimName": "store"}}]
    assert wire(pod, owner(model="pvc://store/llama")) == []
    (container,) = pod["spec"]["containers"]
    assert (container["securityContext"], container["volumeMounts"][0]) == (context, own)
    assert {"HOME", "USER"}.isdisjoint(each["name"] for each in container["env"])
    assert pod["spec"].keys().isdisjoint({"hostIPC", "hostPID", "securityContext"})


def test_vllms_other_name_gives_the_same_pods():
    def made(name):
        pod, of = pod_with(FORK, command=SERVE), owner(name, gpus=2)
        admit(pod, of)
        daemon = daemon_pod(of, 0, wiring_of(of), "operator", NOW)
        for digest in "spec-hash", "serves":
            del daemon["metadata"]["annotations"][f"weightcache.io/{digest}"]
        (keeper,) = daemon["spec"]["containers"]
        return pod, settings_from(build_parser().parse_args(["serve", *keeper.pop("args")])), daemon

    assert made("vllm-plugin") == made("vllm")


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_daemon_pod_has_the_shared_memory_and_the_home_that_an_engine_needs(name):
    pod = daemon_spec(owner(name))
    (keeper,) = pod["containers"]
    volumes = {each["name"]: each.get("emptyDir") for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in keeper["volumeMounts"]}
    assert (mounted["/dev/shm"], mounted[variables(keeper)["HOME"]]) == ({"medium": "Memory"}, {})


@pytest.mark.parametrize(("name", "command"), [("vllm", SERVE), ("sglang", SGLANG)])
def test_a_sidecar_takes_its_engines_user_and_shared_memory(name, command):
    shared = {"name": "shm", "mountPath": "/dev/shm"}
    pod = pod_with(command=command, securityContext={"runAsUser": 7}, volumeMounts=[shared])
    admit(pod, owner(name, placement="Sidecar"), Access.DRA)
    keeper = pod["spec"]["initContainers"][-1]
    assert (keeper["securityContext"]["runAsUser"], shared in keeper["volumeMounts"]) == (7, True)


@pytest.mark.parametrize(("transport", "kept"), [("vmm", True), ("ipc", False)])
def test_with_ipc_an_engine_sees_the_nodes_shared_memory(transport, kept):
    shared = {"name": "shm", "mountPath": "/dev/shm"}
    container = admit(pod_with(command=SERVE, volumeMounts=[shared]), owner(transport=transport))
    assert (shared in container["volumeMounts"]) == kept


def test_a_proxy_and_the_pods_own_startup_probe_are_left_alone():
    probe = {"httpGet": {"port": 8000}}
    pod = pod_with(command=SERVE, startupProbe=probe)
    pod["spec"]["containers"].append(proxy := {"name": "proxy", "image": "envoy", "args": ["org/llama"]})
    assert admit(pod)["startupProbe"] == probe
    assert proxy.keys().isdisjoint({"command", "securityContext", "startupProbe"})


@pytest.mark.parametrize(
    ("args", "added"),
    [
        ([], ["--tensor-parallel-size=8"]),
        (["-pp", "2", "--enable-expert-parallel"], ["--tensor-parallel-size=4"]),
        (["-tp=2", "-dp=4", '--speculative-config={"method": "mtp"}'], []),
    ],
)
def test_the_keeper_gets_the_engines_arguments_and_uses_every_gpu(args, added):
    (keeper,) = daemon_spec(owner(args=args, gpus=4, nodes=2))["containers"]
    (settings,) = settings_of(keeper)
    assert (settings.engine, settings.engine_args, parsed(keeper).nodes) == ("vllm", (*args, *added), 2)


class TestFork:
    module = ("python3", "-m", "vllm.entrypoints.openai.api_server", "--model=org/llama")

    @pytest.mark.parametrize(
        ("written", "before", "after"),
        [
            ({"command": SERVE}, [], SERVE),
            ({"args": ["org/llama"]}, [], SERVE),
            ({"command": ["tini", "--"], "args": SERVE}, ["tini", "--"], SERVE),
            ({"command": [*module]}, [], module),
        ],
    )
    def test_run_goes_where_launch_would_and_only_once(self, written, before, after):
        pod = pod_with(FORK, **written)
        pod["spec"]["containers"].append(proxy := {"name": "proxy", "image": "envoy", "command": ["envoy"]})
        container = admit(pod)
        assert (words_of(container), probed_port(container)) == ([*before, *RUN, *after], 7470)
        assert proxy["command"] == ["envoy"]
        once = copy.deepcopy(pod)
        assert (wire(pod, owner()), pod) == ([], once)

    @pytest.mark.parametrize("share", ["--gpu-memory-utilization=0.45", "--gpu-memory-utilization=$(SHARE)"])
    def test_a_standby_is_taken_where_it_may_fit(self, share):
        pod = pod_with({"run": "standby"}, command=[*SERVE, share])
        assert build_parser().parse_args(words_of(admit(pod))[3:]).standby

    def test_sglang_takes_a_standby_too(self):
        pod = pod_with({"run": "standby"}, command=["sglang", "serve", "org/llama", "--tp=1", "--dp-size=1"])
        assert build_parser().parse_args(words_of(admit(pod, owner(name="sglang")))[3:]).standby

    def test_runs_own_parser_reads_the_preloads_and_the_restart_policy(self):
        pod = pod_with(FORK | {"preload": "my.plugin, numpy"}, command=SERVE)
        pod["spec"]["restartPolicy"] = "OnFailure"
        read = build_parser().parse_args(words_of(admit(pod))[3:])
        assert (read.preload, read.restart, read.words[-3:]) == (["my.plugin", "numpy"], "on-failure", SERVE)

    @pytest.mark.parametrize(
        ("annotations", "container", "cached", "why"),
        [
            (
                {"run": "standby"},
                {"args": ["--kv-cache-memory-bytes=9G"]},
                {},
                "needs --gpu-memory-utilization 0.5 or less: change that, or set",
            ),
            (
                {"run": "standby"},
                {"args": ["--no-enable-extensible-kv-cache", "--gpu_memory_utilization", "0.9"]},
                {},
                "0.5 or less",
            ),
            (
                {"run": "standby"},
                {"args": ["--api-server-count=2"]},
                {},
                "no standby with --api-server",
            ),
            (
                {"run": "standby"},
                {"command": [*SGLANG, "--enable-http2"]},
                {"name": "sglang"},
                "SGLang has no standby with --enable-http2",
            ),
            ({"run": "true"}, {}, {}, "must be fork or standby"),
            ({"preload": "numpy"}, {}, {}, "needs the annotation weightcache.io/run"),
            (
                FORK | {"launch": "manual"},
                {"command": ["/start.sh"]},
                {},
                "run --` before the engine yourself",
            ),
            (FORK, {"command": [*LAUNCH, *SERVE]}, {}, "already has"),
            (FORK, {"command": ["sh", "-c", shlex.join([*RUN, *SERVE])]}, {}, "already has"),
            (FORK, {"command": ["python3", "-u", *module[1:]]}, {}, "would not get -u"),
            (FORK, {"restartPolicy": "Never"}, {}, "set restartPolicy to OnFailure"),
            (FORK, {}, {"nodes": 2}, "must restart on all of them"),
        ],
    )
    def test_what_cannot_be_forked_is_refused(self, annotations, container, cached, why):
        with pytest.raises(UnwirableError, match=why):
            admit(pod_with(annotations, **{"command": SERVE, **container}), owner(**cached))

    @pytest.mark.parametrize("written", [{"args": ["org/llama"]}, {"command": SERVE}])
    def test_a_pod_that_comes_before_its_cache_is_let_in_to_be_made_again(self, written):
        pod = pod_with(FORK, **written)
        inject(pod, None, wiring_of(cache(gpus=1)), "operator")
        assert pod["metadata"]["annotations"]["weightcache.io/wiring"] != str(wiring_of(owner()))
