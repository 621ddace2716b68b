"""Fetches programs into the sandbox's cache, from conda-forge or, where that lacks them, from Debian."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from tools.sandbox import CACHE, CannotRunError

KUBERNETES = "1.34.3"
_PACKAGES = {
    "actionlint": "actionlint shellcheck",
    "docker-compose": "docker-compose",
    "helm": "kubernetes-helm",
    "kind": "kubernetes-kind",
    "kubectl": f"kubernetes-client={KUBERNETES}",
    "minio": "minio-server",
    "rclone": "rclone",
}
_DEBIAN_SOURCE = "deb http://deb.debian.org/debian {suite} main\n"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_ONE_AT_A_TIME = FileLock(CACHE / "tools.lock")


def find(program: str) -> str:
    if program == "promtool":  # conda-forge's prometheus lacks it
        return str(unpack_debian("prometheus") / "usr/bin" / program)
    return str(install(program, *_PACKAGES[program].split()) / program)


@_ONE_AT_A_TIME
def install(name: str, *packages: str) -> Path:
    """The bin folder of an environment that has these packages."""
    prefix = CACHE / "tools" / name
    done = prefix / ".packages"
    if not done.exists() or done.read_text().split() != list(packages):
        if not shutil.which("micromamba"):
            raise CannotRunError(f"it needs micromamba, to fetch {name}")
        print(f"installing {', '.join(packages)}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        private = {"MAMBA_ROOT_PREFIX": str(CACHE / "mamba"), "MAMBA_REGISTER_ENVS": "false"}
        command = [
            "micromamba",
            "create",
            "-qy",
            "-p",
            str(prefix),
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        if subprocess.run([*command, *packages], env=os.environ | private, stdout=sys.stderr).returncode:
            raise CannotRunError(f"micromamba could not install {', '.join(packages)}")
        done.write_text(" ".join(packages))
    return prefix / "bin"


@_ONE_AT_A_TIME
def unpack_debian(packages: str, suite: str = "") -> Path:
    """Unpacked and not installed, with package lists of their own, so that the machine stays as it is."""
    root = CACHE / "tools" / f"debian-{hashlib.sha256((suite + packages).encode()).hexdigest()[:8]}"
    if not root.exists():
        if not shutil.which("apt-get"):
            raise CannotRunError(f"it needs apt-get, to fetch {packages}")
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            Path(scratch, "lists/partial").mkdir(parents=True)
            options = [
                f"Dir::State::Lists={scratch}/lists",
                f"Dir::Cache={scratch}",
                "APT::Sandbox::User=root",
            ]
            if suite:  # in place of the machine's own
                Path(scratch, "sources.list").write_text(_DEBIAN_SOURCE.format(suite=suite))
                options += [f"Dir::Etc::SourceList={scratch}/sources.list", "Dir::Etc::SourceParts=-"]
            apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
            for step in (["update"], ["download", *packages.split()]):
                if subprocess.run([*apt, *step], cwd=scratch).returncode:
                    raise CannotRunError(f"apt-get could not fetch {packages}")
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, f"{scratch}/root"], check=True)
            Path(scratch, "root").rename(root)
    return root


if __name__ == "__main__":
    try:
        program = find(sys.argv[1])
        os.environ["PATH"] += f":{Path(program).parent}"  # actionlint looks for shellcheck there
        os.execv(program, sys.argv[1:])
    except CannotRunError as error:
        sys.exit(str(error))
