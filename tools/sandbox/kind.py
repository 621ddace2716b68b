"""A cluster in Docker, through kind."""

import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tools.sandbox import ROOT, CannotRunError, programs
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import Image

_TWO_WORKERS = """
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes: [{role: control-plane}, {role: worker}, {role: worker}]
"""


@contextmanager
def start(images: Sequence[Image]) -> Iterator[Cluster]:
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        raise CannotRunError("no Docker engine answers")
    kind = programs.find("kind")
    for image in images:
        subprocess.run(["docker", "build", "-t", image.name, "-f", image.dockerfile, ROOT], check=True)
    with tempfile.TemporaryDirectory() as folder:
        kubeconfig = Path(folder) / "kubeconfig"  # or kind would switch the user's current context
        name, own = f"--name=weightcache-{uuid.uuid4().hex[:6]}", f"--kubeconfig={kubeconfig}"
        try:
            create = [kind, "create", "cluster", name, own, "--config=-", "--wait=5m"]
            subprocess.run(create, input=_TWO_WORKERS, text=True, check=True)
            subprocess.run(
                [kind, "load", "docker-image", name, *(image.name for image in images)], check=True
            )
            yield Cluster(kubeconfig)
        finally:
            subprocess.run([kind, "delete", "cluster", name, own])
