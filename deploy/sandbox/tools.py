"""Finds programs on PATH, or else fetches them into the sandbox's cache."""

import hashlib
import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from sandbox import CACHE, CannotRunError

KUBERNETES = "1.34.3"
_PACKAGES = {
    "actionlint": "actionlint shellcheck",
    "docker-compose": "docker-compose",
    "helm": "kubernetes-helm",
    "kind": "kubernetes-kind",
    "kubectl": f"kubernetes-client={KUBERNETES}",
}
# For a machine with no conda: the makers' own builds, and the file beside each that has its checksum.
_RELEASES = {
    "actionlint": (
        "https://github.com/rhysd/actionlint/releases/download/v1.7.7/actionlint_1.7.7_linux_{arch}.tar.gz",
        "actionlint_1.7.7_checksums.txt",
    ),
    "docker-compose": (
        "https://github.com/docker/compose/releases/download/v2.39.2/docker-compose-linux-{machine}",
        "{name}.sha256",
    ),
    "helm": ("https://get.helm.sh/helm-v4.2.0-linux-{arch}.tar.gz", "{name}.sha256sum"),
    "kind": (
        "https://github.com/kubernetes-sigs/kind/releases/download/v0.31.0/kind-linux-{arch}",
        "{name}.sha256sum",
    ),
    "kubectl": (f"https://dl.k8s.io/release/v{KUBERNETES}/bin/linux/{{arch}}/kubectl", "{name}.sha256"),
}
_DEBIAN_SOURCE = "deb http://deb.debian.org/debian {suite} main\n"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def find(program: str) -> str:
    if found := shutil.which(program):
        return found
    if program == "promtool":  # conda-forge's prometheus lacks it
        return str(unpack_debian("prometheus") / "usr/bin" / program)
    if _conda():
        return str(install(program, *_PACKAGES[program].split()) / program)
    pattern, checksums = _RELEASES[program]
    url = pattern.format(arch=ARCHITECTURE, machine=platform.machine())
    return str(download(url, checksums, CACHE / "tools/bin" / program))


def download(url: str, checksums: str, target: Path) -> Path:
    if target.exists():
        return target
    folder, _, name = url.rpartition("/")
    try:
        content, listed = (
            urllib.request.urlopen(at, timeout=60).read()
            for at in (url, f"{folder}/{checksums.format(name=name)}")
        )
    except OSError as error:
        raise CannotRunError(f"{target.name} is not installed and cannot be fetched ({error})") from None
    if hashlib.sha256(content).hexdigest().encode() not in listed.split():
        raise CannotRunError(f"{url} does not match its checksum")
    if url.endswith(".tar.gz"):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            (path,) = (path for path in archive.getnames() if Path(path).name == target.name)
            member = archive.extractfile(path)
            content = member.read() if member else b""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    partial.write_bytes(content)
    partial.chmod(0o755)
    return partial.rename(target)


def _conda() -> str | None:
    return next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)


def install(name: str, *packages: str) -> Path:
    """The bin folder of an environment that has these packages."""
    prefix = CACHE / "tools" / name
    done = prefix / ".packages"
    if not done.exists() or done.read_text().split() != list(packages):
        conda = _conda()
        if conda is None:
            raise CannotRunError(f"it needs micromamba or conda, to fetch {name}")
        print(f"installing {', '.join(packages)}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        private = {"MAMBA_ROOT_PREFIX": str(CACHE / "mamba"), "MAMBA_REGISTER_ENVS": "false"}
        command = [conda, "create", "-qy", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        if subprocess.run([*command, *packages], env=os.environ | private, stdout=sys.stderr).returncode:
            raise CannotRunError(f"{conda} could not install {', '.join(packages)}")
        done.write_text(" ".join(packages))
    return prefix / "bin"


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
