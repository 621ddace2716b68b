"""A two-node cluster of real Kubernetes binaries, in namespaces of its own. See local-cluster.sh."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from tools.sandbox import CACHE, CannotRunError, layers, programs
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import Image

_START_SECONDS = 900  # each node imports every image, which takes minutes on a busy machine
_SCRIPT = Path(__file__).with_name("local-cluster.sh")
_HOST_PROGRAMS = ("apt-get", "ip", "nsenter", "openssl", "setpriv", "unshare")
_DEBIAN_PACKAGES = (
    "busybox-static containerd containernetworking-plugins runc tini"
    " nftables libedit2 libjansson4 libnftables1 libnftnl11 libxtables12"
)
_UNSHARE = [
    "unshare",
    "--net",
    "--mount",
    "--pid",
    "--ipc",
    "--uts",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@contextmanager
def start(
    images: Sequence[Image],
    binder_seconds: int = 1,
    image_volumes: bool = False,
    old_node: int = 0,
    ipv6: bool = False,
    limits: bool = True,
) -> Iterator[Cluster]:
    """The volume binder goes through every claim at that interval. Kubernetes' own is 15 s.

    The node numbered `old_node` has a runtime with no image volumes, whatever its kubelet has.
    """
    _check_machine(limits)
    kubernetes = (f"kubernetes-{part}={programs.KUBERNETES}" for part in ("server", "node", "client"))
    servers = programs.install("kubernetes", "etcd", *kubernetes)
    debian = programs.unpack_debian(_DEBIAN_PACKAGES)
    # Debian 12's containerd is too old for image volumes.
    runtime = programs.unpack_debian("containerd", "forky") if image_volumes else debian
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-", dir=CACHE)))
        (archives := state / "images").mkdir()
        with FileLock(CACHE / "layers.lock"):  # another cluster's start would replace the layers
            _write_archive(archives / "layered", [each for each in images if not each.archive], debian)
        for index, archive in enumerate(filter(None, (each.archive for each in images))):
            (archives / str(index)).symlink_to(archive.resolve())
        env = {
            "PATH": f"{servers}:{runtime}/usr/bin:{debian}/usr/bin:{os.environ['PATH']}",
            "GOGC": "400",  # memory is cheaper here than processor time
            "STATE": str(state),
            "DEBIAN": str(debian),
            "BINDER_SECONDS": str(binder_seconds),
            "IMAGE_VOLUMES": json.dumps(image_volumes),
            "OLD_NODE": str(old_node),
            "IPV6": json.dumps(ipv6),
            "LIMITS": json.dumps(limits),
        }
        stack.callback(lambda: subprocess.run([_SCRIPT, "remove-cgroups"], env=env))
        log = stack.enter_context((state / "start.log").open("w"))
        # Killing this one process, or its parent, ends the PID namespace and everything in it.
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *_UNSHARE, _SCRIPT, "control-plane"],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        _await_start(process, state)
        launcher = ("nsenter", f"--net=/proc/{process.pid}/ns/net")
        yield Cluster(state / "admin.conf", launcher, host_pid=process.pid)


def _check_machine(limits: bool) -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise CannotRunError("it needs root on Linux")
    if limits and not Path("/sys/fs/cgroup/memory/tasks").exists():
        raise CannotRunError("it needs cgroup v1, and this machine has v2")
    if missing := [program for program in _HOST_PROGRAMS if not shutil.which(program)]:
        raise CannotRunError(f"it needs {', '.join(missing)}")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        raise CannotRunError("this machine does not allow new namespaces")


def _write_archive(path: Path, images: Sequence[Image], debian: Path) -> None:
    """In Docker's archive format: layers, a config for each image, and a list of them."""
    base = layers.base(next(debian.glob("**/bin/busybox")), debian / "usr/bin/tini-static")
    python = layers.python()
    with tarfile.open(path, "w") as archive:

        def add_json(name: str, content: object) -> None:
            data = json.dumps(content).encode()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))

        def add_image(
            name: str, stack: list[Path], entrypoint: Sequence[str], env: Mapping[str, str]
        ) -> object:
            for layer in stack:
                if layer.name not in archive.getnames():
                    archive.add(layer, layer.name)
            env = {"PATH": "/usr/local/bin:/usr/bin", "PYTHONUNBUFFERED": "1", **env}
            config = {
                "architecture": programs.ARCHITECTURE,
                "os": "linux",
                "config": {"Entrypoint": entrypoint, "Env": [f"{key}={value}" for key, value in env.items()]},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer.stem}" for layer in stack]},
            }
            add_json(f"{name}.json", config)
            return {"Config": f"{name}.json", "RepoTags": [name], "Layers": [layer.name for layer in stack]}

        listed = [add_image("pause:local", [base], ["tini", "--", "sleep", "2147483647"], {})]
        listed += [
            add_image(each.name, [base, python, *each.layers()], each.entrypoint, each.env) for each in images
        ]
        add_json("manifest.json", listed)


def _await_start(process: subprocess.Popen[bytes], state: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not (state / "ready").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            logs = [state / "start.log", *sorted(state.glob("log/*"))]
            tails = "\n".join(f"--- {log.name}\n{log.read_text(errors='replace')[-600:]}" for log in logs)
            raise CannotRunError(f"it failed to start:\n{tails}")
        time.sleep(0.2)
