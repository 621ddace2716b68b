"""Packs an engine's official wheel for an x86-64 GPU machine that has torch, and no network.

It writes two archives, and activate.sh, which unpacks either there. No Python file in them is edited.
vLLM comes with FlashInfer, and its attention and Marlin lose their float16 kernels. Packing it takes nvcc 13,
strip, zstd, and torch 2.12 or newer. SGLang comes with CuTe DSL, and needs its Triton attention backend.
"""

import argparse
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.pack import kernels, wheels

HERE = Path(__file__).parent
DROPPED = [
    # These serve the Rust front end, MLA and sparse attention, the API's own web page, and translations.
    *("vllm/vllm-rs", "vllm/_flashmla*.so", "vllm/_deepselect*.so", "vllm/third_party/fmha_sm100"),
    *("vllm/entrypoints/serve/instrumentator/static/*.js", "mistral_common/data/*", "pycountry/locales"),
    # vLLM chooses FlashAttention 4 for an FP8 KV cache if this is there, and then fails without CuTe DSL.
    "vllm/vllm_flash_attn/cute",
]
# Of all that SGLang asks for, it serves text with these.
SGLANG_NEEDS = """
aiohttp apache-tvm-ffi blake3 compressed-tensors dill distro einops fastapi gguf jsonschema meteorjson msgspec
ninja nvidia-ml-py openai openai-harmony opentelemetry-api partial-json-parser pillow prometheus-client psutil
pybase64 pydantic python-multipart pyzmq requests sentencepiece setproctitle soundfile transformers uvicorn
uvloop xgrammar zstandard
"""
# These are SGLang's Rust libraries, its attention kernels, and a second binding of zstd.
SGLANG_DROPPED = ["sglang/**/*.so", "sgl_kernel/flash*.so", "sgl_kernel/infllm*.so", "zstandard/_cffi*.so"]
SCRIPT = """#!/usr/bin/env python3
import sys
from {module} import main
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


def write_script(site: Path, name: str, module: str) -> None:
    (site / "bin").mkdir()
    (site / "bin" / name).write_text(SCRIPT.format(module=module))
    (site / "bin" / name).chmod(0o755)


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
    write_script(site, "vllm", "vllm.entrypoints.cli.main")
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


def unpack_vllm(args: argparse.Namespace, present: dict[str, str], folder: Path) -> dict[Path, str]:
    """Gives each archive's folder, and the package whose version names it."""
    vllm, flashinfer = folder / "vllm", folder / "flashinfer"
    wheels.unpack_with_needs([Requirement(f"vllm=={args.version}")], args.python, present, vllm)
    needs = wheels.applying(wheels.unpacked(vllm)["vllm"].requires or (), (), args.python)
    wheels.unpack([need for need in needs if need.name == "flashinfer-python"], args.python, flashinfer)
    prepare_vllm(vllm, args.arch, args.cache)
    prepare_flashinfer(flashinfer)
    return {vllm: "vllm", flashinfer: "flashinfer-python"}


def unpack_sglang(args: argparse.Namespace, present: dict[str, str], folder: Path) -> dict[Path, str]:
    sglang, cutlass = folder / "sglang", folder / "cutlass"
    own = f"sglang=={args.version}", f"sglang-kernel=={args.sglang_kernel}"
    wheels.unpack([*map(Requirement, own)], args.python, sglang)
    needs = wheels.applying(wheels.unpacked(sglang)["sglang"].requires or (), (), args.python)
    pins = {str(canonicalize_name(need.name)): need.specifier for need in needs}
    lacking = [f"{name}{pins.get(name, '')}" for name in SGLANG_NEEDS.split() if name not in present]
    wheels.unpack_with_needs([*map(Requirement, lacking)], args.python, present, sglang)
    dropped = [*SGLANG_DROPPED, f"sgl_kernel/sm{100 if args.arch == 90 else 90}/*.so"]
    remove([path for pattern in dropped for path in sglang.glob(pattern)])
    write_script(sglang, "sglang", "sglang.cli.main")

    parts = [f"nvidia-cutlass-dsl{each}" for each in ("", "-libs-core", "-libs-base", "-libs-cu13")]
    wheels.unpack([Requirement(f"{name}{pins[parts[0]]}") for name in parts], args.python, cutlass)
    # A .pth file would point there, but Python reads none on PYTHONPATH.
    (cutlass / "nvidia_cutlass_dsl/dsl_packages/cutlass").rename(cutlass / "cutlass")
    if args.arch < 100:  # Dense models import it on any GPU, and run its kernels only on Blackwell.
        remove([cutlass / "nvidia_cutlass_dsl"])
    return {sglang: "sglang", cutlass: parts[0]}


ENGINES = {"vllm": unpack_vllm, "sglang": unpack_sglang}


def write_parts(archive: bytes, name: str, largest: int, out: Path) -> None:
    remove(list(out.glob(f"{name}.tar.xz.*")))
    starts = range(0, len(archive), largest)
    for number, start in enumerate(starts, 1):
        # The padding makes a shell's glob list the parts in order.
        part = out / f"{name}.tar.xz.{number:0{len(str(len(starts)))}}of{len(starts)}"
        print(f"{part}: {part.write_bytes(archive[start : start + largest]) / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.pack", description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("version", help="the engine's version, such as 0.36.0")
    parser.add_argument("--python", required=True, help="the machine's Python, such as 3.12")
    parser.add_argument("--arch", required=True, type=int, help="its GPU's architecture, such as 90")
    parser.add_argument("--installed", required=True, type=Path, help="its `pip freeze` or `pip list`")
    parser.add_argument("--sglang-kernel", default="0.4.5", help="for its torch; the default is for 2.11")
    parser.add_argument("--part-mib", type=int, default=1024, help="the largest size of a part")
    parser.add_argument("--out", type=Path, default=Path("dist/packs"))
    parser.add_argument("--cache", type=Path, default=Path("build/kernels"), help="keeps compiled kernels")
    args = parser.parse_args()
    args.python, present = ".".join(args.python.split(".")[:2]), wheels.installed(args.installed.read_text())
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for site, package in ENGINES[args.engine](args, present, Path(folder)).items():
            # xz unpacks on many cores only what it packed in blocks.
            tar = ["tar", "--sort=name", "-I", "xz -T0 -6 --block-size=32MiB", "-cC", str(site), "."]
            name = f"{site.name}-{wheels.unpacked(site)[package].version}"
            write_parts(subprocess.check_output(tar), name, args.part_mib << 20, args.out)
    shutil.copy(HERE / "activate.sh", args.out)


if __name__ == "__main__":
    main()
