"""Environments with an engine's official wheel, and enough of its requirements to import its parsers."""

import re
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from sandbox import ROOT

PINNED = {"vllm": "0.35.0", "sglang": "1.0.1"}
_TORCH = "torch==2.13.0"
# Kernels, and what would bring a build of torch for them. They come to many gigabytes.
_FOR_GPUS = re.compile(
    r"torch|timm|flashinfer|nvidia|nvshmem|cuda|sgl-|sglang-|.*-kernels|tilelang|tokenspeed|pynv|.*tensors?$",
    re.I,
)


def folder_of(engine):
    return ROOT / "build" / f"{engine}-{PINNED[engine]}"


def installed(engine):
    """Its Python, or None."""
    folder = folder_of(engine)
    return folder / "bin/python" if (folder / ".installed").exists() else None


def install(engine):
    folder = folder_of(engine)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, "--no-deps", f"{engine}=={PINNED[engine]}"], check=True)
    (wheel,) = metadata.distributions(name=engine, path=[str(next(folder.glob("lib/*/site-packages")))])
    needs = [each for each in map(Requirement, wheel.requires) if "extra" not in str(each.marker)]
    wanted = [str(each) for each in needs if not _FOR_GPUS.match(each.name)]
    subprocess.run([*pip, _TORCH, "compressed-tensors", "safetensors", *wanted], check=True)
    (folder / ".installed").touch()
    return installed(engine)
