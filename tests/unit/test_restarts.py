"""The annotations that put an engine under `weightcache run`."""

import copy
import py_compile
import re
import subprocess
import sys

import pytest

from tests.support.snapshots import cache, engine_body, wire
from weightcache_daemon.cli.main import build_parser
from weightcache_operator.api.spec import Access
from weightcache_operator.pods.invocations import words_of
from weightcache_operator.pods.parts import UnwirableError

RUN = "-m weightcache_daemon run --restart=always --"


def pod_with(command="python3 app.py", args="", **annotations):
    pod = engine_body("a")
    given = {"run": "fork", **annotations}
    pod["metadata"]["annotations"] = {f"weightcache.io/{k}": v for k, v in given.items() if v is not None}
    pod["spec"]["containers"][0] |= {k: v.split() for k, v in (("command", command), ("args", args)) if v}
    return pod


def admit(pod, access=None, **spec):
    wire(pod, cache(**spec), access)
    return words_of(pod["spec"]["containers"][0])


@pytest.mark.parametrize(
    ("command", "args", "expected"),
    [
        ("python3 app.py", "--port 1", f"python3 {RUN} app.py --port 1"),
        ("python", "app.py -u", f"python {RUN} app.py -u"),
        ("", "python3.12 -m app.main -m", f"python3.12 {RUN} -m app.main -m"),
        (
            "/venv/bin/python -uO -X dev",
            "-Werror app.py",
            f"/venv/bin/python -uO -X dev -Werror {RUN} app.py",
        ),
        ("python3 -um", "app -um", f"python3 -u {RUN} -m app -um"),
        ("python3", "-mapp.main", f"python3 {RUN} -m app.main"),
        ("python3 -B -uOmapp", "1", f"python3 -B -uO {RUN} -m app 1"),
        ("python3 -Wmodule app.py", "", f"python3 -Wmodule {RUN} app.py"),
        ("python3 $(FLAGS) app.py", "", f"python3 $(FLAGS) {RUN} app.py"),
        ("$(PYTHON) $(SCRIPT)", "$(FLAGS)", f"$(PYTHON) {RUN} $(SCRIPT) $(FLAGS)"),
        ("python3 $(UNKNOWN) 1", "", f"python3 {RUN} $(UNKNOWN) 1"),
        ("tini --", "python3 app.py -- python x", f"tini -- python3 {RUN} app.py -- python x"),
    ],
)
def test_run_goes_between_pythons_own_options_and_the_script_and_only_once(command, args, expected):
    pod = pod_with(command, args)
    variables = {"FLAGS": "-u", "PYTHON": "/venv/bin/python", "SCRIPT": "app.py"}
    pod["spec"]["containers"][0]["env"] = [{"name": k, "value": v} for k, v in variables.items()]
    assert admit(pod) == expected.split()
    assert admit(copy.deepcopy(pod)) == expected.split()


@pytest.mark.parametrize(
    ("annotations", "standby", "preload"),
    [
        ({}, False, None),
        ({"run": "standby", "preload": "torch, my.kernels\nnumpy"}, True, ["torch", "my.kernels", "numpy"]),
        ({"preload": ""}, False, []),
    ],
)
def test_runs_own_parser_reads_the_annotations(annotations, standby, preload):
    parsed = build_parser().parse_args(admit(pod_with(**annotations))[3:])
    assert (parsed.standby, parsed.preload, parsed.words[-1]) == (standby, preload, "app.py")


def test_the_script_sees_the_arguments_path_and_options_that_it_would_have(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text("import sys; print(sys.argv, sys.path, sys.flags.optimize)")
    py_compile.compile(tmp_path / "app/main.py", tmp_path / "app/built.pyc")
    for script in ("app/main.py", "app/built.pyc", "-m app.main", "-Omapp.main", "-P app/main.py"):
        pod = pod_with(f"{sys.executable} -O {script}", "--port -- 1", preload="")
        pod["spec"]["restartPolicy"] = "OnFailure"
        before = words_of(pod["spec"]["containers"][0])
        plain, forked = (subprocess.check_output(each, cwd=tmp_path) for each in (before, admit(pod)))
        assert forked == plain


def test_the_working_folder_hides_nothing_from_run_and_what_run_hides_is_named(tmp_path):
    (tmp_path / "app").mkdir()
    for file in ("http.py", "app/secrets.py", "app/own.py", "app/main.py"):
        (tmp_path / file).touch()
    pod = pod_with(f"{sys.executable} app/main.py", preload="")
    pod["spec"]["restartPolicy"] = "OnFailure"
    done = subprocess.run(admit(pod), cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"`import (\w+)` will give", done.stderr) == ["secrets"]


def test_a_default_preload_that_fails_is_left_out(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('broken')")
    (tmp_path / "transformers.py").touch()  # as an old release, it has none of the modules
    (tmp_path / "app.py").write_text("print('served')")
    pod = pod_with(f"{sys.executable} app.py")
    pod["spec"]["restartPolicy"] = "OnFailure"
    done = subprocess.run(admit(pod), cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "served\n"
    assert "cannot preload 'torch' (OSError: broken)" in done.stderr


@pytest.mark.parametrize("first", [None, "fork", "standby"])
@pytest.mark.parametrize("then", ["fork", "standby", "true"])
def test_a_copy_of_a_wired_pod_is_warned_that_another_annotation_changes_nothing(first, then):
    pod = pod_with(args="--standby", run=first)
    admit(pod)
    pod["metadata"]["annotations"]["weightcache.io/run"] = then
    assert len(wire(pod, cache())) == (first != then)


def test_a_containers_own_restart_policy_counts_before_its_pods():
    pod = pod_with()
    pod["spec"]["restartPolicy"] = "Never"
    with pytest.raises(UnwirableError, match="set restartPolicy to OnFailure"):
        admit(copy.deepcopy(pod))
    pod["spec"]["containers"][0]["restartPolicy"] = "OnFailure"
    assert "--restart=on-failure" in admit(pod)


def test_with_the_keeper_in_the_same_container_the_supervisor_starts_run():
    words = admit(pod_with(), Access.SAME_CONTAINER, gpus=1, placement="Sidecar")
    assert words[3] == "supervise"
    assert " ".join(words).endswith(f" -- python3 {RUN} app.py")


@pytest.mark.parametrize(
    "command",
    [
        "",
        "python3",
        "python3 -m",
        "python3 -um",
        "python3 -Im app",
        "python3 -X",
        "python3 -",
        "python3 -c pass",
        "python3 -I app.py",
        "sh -c python3 app.py",
        "uvicorn app:app",
        "serve --language python app.py",
    ],
)
def test_a_command_that_shows_no_script_is_refused_with_what_to_write(command):
    with pytest.raises(UnwirableError, match="exec python3 -m weightcache_daemon run --standby -- SCRIPT"):
        admit(pod_with(command, run="standby"))


@pytest.mark.parametrize(
    ("written", "why"),
    [
        ({"run": "true"}, "must be fork or standby, not 'true'"),
        ({"run": None, "preload": "torch"}, "needs the annotation weightcache.io/run"),
        ({"preload": "torch,--standby"}, "'--standby' is none"),
        ({"command": "python3 -m weightcache_daemon run -- app.py"}, "already has"),
    ],
)
def test_an_annotation_that_cannot_be_meant_is_refused(written, why):
    with pytest.raises(UnwirableError, match=why):
        admit(pod_with(**written))


def test_a_proxy_beside_the_engine_must_be_left_out_by_name():
    pod = pod_with()
    pod["spec"]["containers"].append(proxy := {"name": "proxy", "image": "proxy", "command": ["envoy"]})
    with pytest.raises(UnwirableError, match=r"container proxy\..*weightcache.io/containers"):
        admit(copy.deepcopy(pod))
    pod["metadata"]["annotations"]["weightcache.io/containers"] = "main"
    assert admit(pod) == f"python3 {RUN} app.py".split()
    assert proxy["command"] == ["envoy"]
