"""Finds programs on PATH, or else installs them from conda-forge into the sandbox's cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from sandbox import CACHE, CannotRunError

KUBERNETES = "1.34.3"
_PACKAGES = {
    "helm": "kubernetes-helm",
    "kind": "kubernetes-kind",
    "kubectl": f"kubernetes-client={KUBERNETES}",
}


def find(program: str) -> str:
    return shutil.which(program) or str(install(program, _PACKAGES[program]) / program)


def install(name: str, *packages: str) -> Path:
    """The bin folder of an environment that has these packages."""
    prefix = CACHE / "tools" / name
    done = prefix / ".packages"
    if not done.exists() or done.read_text().split() != list(packages):
        conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if conda is None:
            raise CannotRunError(f"{name} is not installed, and neither is micromamba or conda to fetch it")
        print(f"installing {', '.join(packages)}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        private = {"MAMBA_ROOT_PREFIX": str(CACHE / "mamba"), "MAMBA_REGISTER_ENVS": "false"}
        command = [conda, "create", "-qy", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        if subprocess.run([*command, *packages], env=os.environ | private, stdout=sys.stderr).returncode:
            raise CannotRunError(f"{conda} could not install {', '.join(packages)}")
        done.write_text(" ".join(packages))
    return prefix / "bin"


if __name__ == "__main__":
    try:
        os.execv(find(sys.argv[1]), sys.argv[1:])
    except CannotRunError as error:
        sys.exit(str(error))
