"""Pods that run an engine's official wheel on a CPU.

A wheel's environment is too large for an image that each node would import, so the pods mount it.
"""

import shlex
import subprocess

from tests.e2e.objects import with_host_paths
from tests.vllm.checkpoints import CASES
from tools.sandbox import ROOT, layers
from tools.sandbox.cluster import condition, until

_LSCPU_FLAGS = {
    "vllm": ["--json", "--extended=CPU,CORE,NODE", "--online"],
    "sglang": ["-p=CPU,Core,Socket,Node,Cache"],
}
_ENVIRONMENT = {
    "PYTHONPATH": "/stand-in-cpu:/packages",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # the image has no C++ compiler
}


def packages_of(engine):
    return ROOT / f"build/{engine}/lib/python{layers.PYTHON}/site-packages"


def mounted(engine, folder, environment, **programs):
    """The volumes for the wheel and a model at /model, and what a container needs to use them."""
    CASES["bf16-native-dense"].make(model := folder / "model")
    # The CPU workers need this program, and the image has only BusyBox.
    cpus = subprocess.check_output(["lscpu", *_LSCPU_FLAGS[engine]], text=True)
    programs["lscpu"] = f"#!/bin/sh\necho {shlex.quote(cpus.strip())}\n"
    for name, source in programs.items():
        (folder / name).write_text(source)
    for path in folder.rglob("*"):
        path.chmod(0o755)
    paths = {
        "/packages": packages_of(engine).resolve(),
        "/stand-in-cpu": ROOT / f"tests/{engine}/stand_in_cpu",
        "/model": model,
        **{f"/usr/bin/{name}": folder / name for name in programs},
    }
    return with_host_paths(paths, _ENVIRONMENT | environment)


def await_build(cluster, name="smollm"):
    """It is two starts of the engine, on cores that other tests are using."""
    until(
        lambda: condition(cluster.get("weightcache", name), "Ready").get("reason") == "Ready",
        "a build",
        900,
    )
