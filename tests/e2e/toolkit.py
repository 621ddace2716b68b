"""NVIDIA's own runtime and NRI plugin on each node of a local cluster, set up as the GPU Operator does it.

The devices are stand-ins, and so are their descriptions, which the device plugin would write.
"""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import daemon_set, with_host_paths
from tools.sandbox.cluster import until

PROGRAMS = ("nvidia-ctk-installer", "nvidia-container-runtime")
# The installer's own wrapper passes its runtime by where the kernel has no driver.
_SCRIPT = """
mkdir -p /run/cdi
echo "$PLUGINS" >/run/cdi/plugin.json
echo "$MANAGEMENT" >/run/cdi/management.json
printf '#!/bin/sh\\nXDG_CONFIG_HOME=/var/lib/nvidia/toolkit/.config exec "%s" "$@"\\n' "$RUNTIME" >$HANDLER
chmod +x $HANDLER
exec /installer --runtime=containerd --ignore-errors --create-device-nodes=none --toolkit-source-root=/none \
  --toolkit-install-dir=/var/lib/nvidia --enable-nri-plugin --nri-socket=/run/nri/nri.sock --nri-namespace=gpu
"""


def _described(kind, devices):
    def device(name, indices):
        nodes = [{"path": f"/dev/nvidia{at}", "hostPath": "/dev/zero"} for at in indices]
        return {"name": name, "containerEdits": {"deviceNodes": nodes}}

    edits = {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}
    listed = [device(*each) for each in devices.items()]
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": listed, "containerEdits": edits})


@contextmanager
def installed(system, uuid):
    """Each node has two GPUs, and the second has this UUID."""
    installer, runtime = (str(Path(shutil.which(each)).resolve()) for each in PROGRAMS)
    variables = {
        "PLUGINS": _described("k8s.device-plugin.nvidia.com/gpu", {"GPU-other": [0], uuid: [1]}),
        "MANAGEMENT": _described("management.nvidia.com/gpu", {"all": [0, 1]}),
        "RUNTIME": runtime,
        "HANDLER": "/var/lib/nvidia-container-runtime",
        "NVIDIA_CONTAINER_RUNTIME_MODE": "cdi",
        "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND": "management.nvidia.com/gpu",
    }
    paths = {at: at for at in ("/run/cdi", "/run/nri", "/var/lib")} | {"/installer": installer}
    volumes, container = with_host_paths(paths, variables, is_read_only=False)
    container |= {"name": "toolkit", "image": STAND_IN_GPU.name, "command": ["sh", "-ec", _SCRIPT]}
    system.apply(daemon_set("toolkit", {"containers": [container], "volumes": volumes}))

    def plugins():
        return system.kubectl("logs", "-l", "app=toolkit", "--tail=-1").count("Started plugin")

    try:
        until(lambda: plugins() == 2, "the NRI plugin on both nodes")
        yield
    finally:
        system.kubectl("delete", "daemonset", "toolkit")
