"""Packs vLLM's official wheel for an x86-64 GPU machine that has torch, and no network.

It writes an archive for vLLM, one for FlashInfer, and activate.sh, which unpacks either there. No Python file
of theirs is edited, but attention and Marlin lose their float16 kernels. Packing takes nvcc 13, strip, tar,
xz, zstd, and torch 2.12 or newer.
"""

import argparse
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tools.pack_vllm import kernels, wheels

HERE = Path(__file__).parent
DROPPED = [
    # These serve the Rust front end, MLA and sparse attention, the API's own web page, and translations.
    *("vllm/vllm-rs", "vllm/_flashmla*.so", "vllm/_deepselect*.so", "vllm/third_party/fmha_sm100"),
    *("vllm/entrypoints/serve/instrumentator/static/*.js", "mistral_common/data/*", "pycountry/locales"),
    # vLLM chooses FlashAttention 4 for an FP8 KV cache if this is there, and then fails without CuTe DSL.
    "vllm/vllm_flash_attn/cute",
]
SCRIPT = """#!/usr/bin/env python3
import sys
from vllm.entrypoints.cli.main import main
if __name__ == "__main__":
    sys.exit(main())
"""
PLUGIN = {
    "METADATA": "Metadata-Version: 2.1\nName: older-torch\nVersion: 1\n",
    "entry_points.txt": "[vllm.general_plugins]\nolder_torch = older_torch:register\n",
}


def remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def prepare_vllm(site: Path, arch: int, cache: Path) -> None:
    # Hopper runs FlashAttention 3, and other GPUs run 2.
    dropped = [*DROPPED, f"vllm/vllm_flash_attn/_vllm_fa{2 if arch == 90 else 3}_C*.so"]
    remove([path for pattern in dropped for path in site.glob(pattern)])
    cache.mkdir(parents=True, exist_ok=True)
    for path in site.glob("vllm/**/*.so"):
        subprocess.run(["strip", "--strip-unneeded", path], check=True)
        library = bytearray(path.read_bytes())
        kernels.trim(library, arch, partial(kernels.assemble, arch=arch, cache=cache))
        path.write_bytes(library)
    (site / "bin").mkdir()
    (site / "bin/vllm").write_text(SCRIPT)
    (site / "bin/vllm").chmod(0o755)
    (site / "older_torch-1.dist-info").mkdir()
    for name, text in PLUGIN.items():
        (site / "older_torch-1.dist-info" / name).write_text(text)
    shutil.copy(HERE / "older_torch.py", site)
    newer = distribution("torch").locate_file("torch/fx/passes/split_module.py")
    shutil.copy(str(newer), site / "newer_split_module.py")


def prepare_flashinfer(site: Path) -> None:
    """Most of the wheel is generated CUDA for special models. The autotuner's timer is in nv_internal."""
    package = site / "flashinfer"
    remove([path for path in package.glob("data/csrc/*/") if path.is_dir() and path.name != "nv_internal"])
    remove([path for path in package.rglob("*.cu*") if not path.is_relative_to(package / "data")])


def write_parts(archive: bytes, name: str, largest: int, out: Path) -> None:
    remove(list(out.glob(f"{name}.tar.xz.*")))
    starts = range(0, len(archive), largest)
    for number, start in enumerate(starts, 1):
        # The padding makes a shell's glob list the parts in order.
        part = out / f"{name}.tar.xz.{number:0{len(str(len(starts)))}}of{len(starts)}"
        print(f"{part}: {part.write_bytes(archive[start : start + largest]) / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.pack_vllm", description=__doc__)
    parser.add_argument("version", help="vLLM's version, such as 0.36.0")
    parser.add_argument("--python", required=True, help="the machine's Python, such as 3.12")
    parser.add_argument("--arch", required=True, type=int, help="its GPU's architecture, such as 90")
    parser.add_argument("--installed", required=True, type=Path, help="its `pip freeze` or `pip list`")
    parser.add_argument("--part-mib", type=int, default=1024, help="the largest size of a part")
    parser.add_argument("--out", type=Path, default=Path("dist/packs"))
    parser.add_argument("--cache", type=Path, default=Path("build/kernels"), help="keeps compiled kernels")
    args = parser.parse_args()
    python, present = ".".join(args.python.split(".")[:2]), wheels.installed(args.installed.read_text())
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        vllm, flashinfer = Path(folder, "vllm"), Path(folder, "flashinfer")
        wheels.unpack_with_needs(Requirement(f"vllm=={args.version}"), python, present, vllm)
        needs = wheels.applying(wheels.unpacked(vllm)["vllm"].requires or (), (), python)
        wheels.unpack([need for need in needs if need.name == "flashinfer-python"], python, flashinfer)
        prepare_vllm(vllm, args.arch, args.cache)
        prepare_flashinfer(flashinfer)
        for site, package in ((vllm, "vllm"), (flashinfer, "flashinfer-python")):
            # xz unpacks on many cores only what it packed in blocks.
            tar = ["tar", "--sort=name", "-I", "xz -T0 -6 --block-size=32MiB", "-cC", str(site), "."]
            name = f"{site.name}-{wheels.unpacked(site)[package].version}"
            write_parts(subprocess.check_output(tar), name, args.part_mib << 20, args.out)
    shutil.copy(HERE / "activate.sh", args.out)


if __name__ == "__main__":
    main()
