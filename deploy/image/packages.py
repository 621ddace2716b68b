"""Lays out the packages that the init container copies into daemon and engine pods."""

import argparse
import compileall
import platform
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
# Used only where an image lacks its own. The CUDA 12 bindings work with newer drivers too.
REQUIREMENTS = [
    "cffi>=2",  # for google-auth's cryptography
    "cuda-bindings>=12.8,<13",
    "google-crc32c>=1.5",
    "grpcio>=1.60",
    "nvidia-ml-py>=12.535",
    "prometheus-client>=0.17",
    "protobuf>=4.21",
    "xxhash>=3.5",
]
# For keepers alone, and once for every Python: all in it that is compiled has the stable ABI or is optional.
HUB_REQUIREMENTS = [
    "botocore>=1.34",
    "exceptiongroup",  # pip judges markers by its own Python
    "google-auth[requests]>=2.30",
    "huggingface_hub>=0.34",
]


def add_own_code(folder: Path) -> None:
    skip = shutil.ignore_patterns("__pycache__")
    for package in (ROOT / "loader/weightcache", ROOT / "daemon/weightcache_daemon"):
        shutil.copytree(package, folder / "common" / package.name, ignore=skip)
    add_entry_points(folder / "common")
    (folder / "hook").mkdir()
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), folder / "hook")


def add_entry_points(folder: Path) -> None:
    """vLLM finds its plugins through the records of installed distributions."""
    import tomllib  # here, as tests import this module on Python 3.10 too

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    record = folder / f"{project['name']}-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    with (record / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file
            )


def add_requirements(folder: Path, python: str) -> None:
    _install(folder / f"python{python}", python, REQUIREMENTS)


def add_hub(folder: Path) -> None:
    """Beside the folder that every pod copies."""
    _install(folder.with_name("hub"), PYTHONS[0], HUB_REQUIREMENTS)


def add_bytecode(folder: Path) -> None:
    """Pods cannot write any, so each start would compile our code. A copy changes the files' times."""
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(folder / "common", quiet=1, invalidation_mode=mode)


def _install(folder: Path, python: str, requirements: list[str]) -> None:
    # glibc 2.28 is as old as torch's own wheels go. protobuf's compiled wheel has only the older tag.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    target = [f"--python-version={python}", *platforms, f"--target={folder}"]
    subprocess.run([*install, *target, *requirements], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    add_own_code(folder)
    add_hub(folder)
    for python in PYTHONS:
        add_requirements(folder, python)
    add_bytecode(folder)


if __name__ == "__main__":
    main()
