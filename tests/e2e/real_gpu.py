"""This machine's GPU on the first node of a local cluster, through NVIDIA's own runtime and device plugin."""

import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tests.e2e.objects import bare_pod, with_host_paths
from tools.sandbox.cluster import until
from tools.sandbox.images import OPERATOR, Image

PROGRAMS = ("nvidia-container-runtime", "nvidia-cdi-hook", "nvidia-device-plugin")
# It has Python and BusyBox, and neither the driver nor anything of ours.
BARE = Image("weightcache-bare:dev", OPERATOR.dockerfile, list)
NODE = "node1"
_INSTALL = """
mkdir -p /var/lib/nvidia/nvidia-container-runtime
printf '[nvidia-ctk]\\npath = "%s"\\n' "$HOOK" >/var/lib/nvidia/nvidia-container-runtime/config.toml
printf '#!/bin/sh\\nXDG_CONFIG_HOME=/var/lib/nvidia exec "%s" "$@"\\n' "$RUNTIME" >$HANDLER
chmod +x $HANDLER
"""
# Triton compiles a launcher for each kernel.
_COMPILER = (
    "/usr/include",
    "/usr/lib/gcc",
    "/usr/libexec",
    f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
)
# The variables that make a packed vLLM run.
_PASSED_ON = ("VLLM_", "TORCHINDUCTOR_DYNAMIC", "FLASHINFER_USE", "FLASHINFER_NO")


def install(system):
    """The plugin both names the GPU by its UUID and describes it for CDI, as under the GPU Operator."""
    runtime, hook, plugin = (str(Path(shutil.which(each)).resolve()) for each in PROGRAMS)
    named = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    system.apply({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **named})

    def run(name, command, variables, paths, **spec):
        volumes, container = with_host_paths(paths, variables, is_read_only=False)
        container |= {"name": name, "image": BARE.name, "command": command}
        system.apply(
            bare_pod(name, {"nodeName": NODE, "containers": [container], "volumes": volumes, **spec}, {})
        )

    variables = {"RUNTIME": runtime, "HOOK": hook, "HANDLER": "/var/lib/nvidia-container-runtime"}
    run("toolkit", ["sh", "-ec", _INSTALL], variables, {"/var/lib": "/var/lib"}, restartPolicy="Never")
    system.wait("--for=jsonpath={.status.phase}=Succeeded", "pod/toolkit")
    variables = {
        "NVIDIA_VISIBLE_DEVICES": "all",
        "DEVICE_LIST_STRATEGY": "envvar,cdi-annotations",
        "NVIDIA_CDI_HOOK_PATH": hook,
    }
    sockets = "/var/lib/kubelet/device-plugins"
    paths = {"/plugin": plugin, sockets: sockets, "/var/run/cdi": "/run/cdi", "/driver-root": "/"}
    run("device-plugin", ["/plugin"], variables, paths, runtimeClassName="nvidia")
    until(lambda: system.get("node", NODE)["status"]["allocatable"].get("nvidia.com/gpu"), "the GPU")


def with_vllm(paths, variables):
    """The volumes for this Python's vLLM and torch, and what a container needs to use them."""
    sites = [*dict.fromkeys(str(Path(find_spec(each).origin).parents[1]) for each in ("vllm", "torch"))]
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)} | variables
    variables |= {
        "PYTHONPATH": ":".join(sites),
        "PATH": "/usr/local/bin:/usr/bin:/usr/machine-bin",
        "CPATH": sysconfig.get_path("include"),
        "TRITON_LIBCUDA_PATH": str(Path(re.search(r"libcuda\.so\.1 .*=> (\S+)", known)[1]).resolve().parent),
    }
    return with_host_paths(
        {at: at for at in (*sites, *_COMPILER)} | {"/usr/machine-bin": "/usr/bin", **paths}, variables
    )
