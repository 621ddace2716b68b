"""Unpacks a wheel, and what it needs that the machine lacks."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# These are too large to carry. The machine brings torch, and an engine starts without the others.
LEFT_OUT = re.compile(
    r"torch.*|triton|nvidia-.*|flashinfer-python|.*-kernels|tilelang|tokenspeed-mla|pynvvideocodec"
    r"|fastsafetensors|instanttensor|outlines-core|mcp|opentelemetry-.*|fastapi-cli|fastar|supervisor"
)


def installed(listing: str) -> dict[str, str]:
    """Reads the output of `pip freeze` or `pip list`. A version that it does not give is empty."""
    rows = re.findall(r"^(\w[\w.-]*)(?:(?:==| +)(\d\S*))?", listing, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in rows}


def applying(requires: Iterable[str], extras: Iterable[str], python: str) -> list[Requirement]:
    machine = dict(python_version=python, python_full_version=f"{python}.0", platform_machine="x86_64")
    cases = [{**machine, "extra": extra} for extra in ("", *extras)]
    needs = map(Requirement, requires)
    return [need for need in needs if not need.marker or any(map(need.marker.evaluate, cases))]


def unpack(needs: list[Requirement], python: str, site: Path) -> None:
    # pip takes a platform literally, and tries no older glibc by itself.
    platforms = [
        f"--platform=manylinux{glibc}_x86_64" for glibc in (2014, *(f"_2_{n}" for n in range(5, 35)))
    ]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{need.name}{need.specifier}" for need in needs]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", folder, *names], check=True)
        for wheel in Path(folder).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def unpacked(site: Path) -> dict[str, PathDistribution]:
    return {canonicalize_name(each.name): each for each in map(PathDistribution, site.glob("*.dist-info"))}


def unpack_with_needs(level: list[Requirement], python: str, present: dict[str, str], site: Path) -> None:
    """pip's resolver would insist on the engine's own torch, so this descends a level at a time."""
    while level:
        unpack(level, python, site)
        done = unpacked(site)
        versions = present | {name: each.version for name, each in done.items()}
        parents, level = level, []
        for parent in parents:
            for need in applying(done[canonicalize_name(parent.name)].requires or (), parent.extras, python):
                name = canonicalize_name(need.name)
                if name not in versions and not LEFT_OUT.fullmatch(name):
                    level.append(need)
                elif versions.get(name) and versions[name] not in need.specifier:
                    print(f"{parent.name} asks for {name}{need.specifier}, and gets {versions[name]}")
