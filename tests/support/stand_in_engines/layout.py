"""Installs the stand-in for SGLang, with a stand-in GPU for it, in a folder for PYTHONPATH."""

import shutil
from pathlib import Path

_HERE = Path(__file__).parent
WITHOUT_DESCRIPTORS = "0.5.23"


def write(root, version="1.0.1"):
    files = {
        "sglang/launch_server.py": "import sys, engines; engines.server(sys.argv[1:])",
        "sglang/srt/weight_cache/daemon.py": "import sys, engines; engines.daemon(sys.argv[1:])",
        f"sglang-{version}.dist-info/METADATA": f"Name: sglang\nVersion: {version}\n",
        "cuda/bindings/driver.py": (_HERE.parents[1] / "e2e/stand_in_gpu/driver.py").read_text(),
    }
    for package in ("cuda", "cuda/bindings", "flashinfer", "sglang"):
        files[f"{package}/__init__.py"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for module in ("engines.py", "pynvml.py"):
        shutil.copy(_HERE / module, root)


def write_image(root):
    write(root / "opt/stand-in")
    write(root / "opt/older", WITHOUT_DESCRIPTORS)


if __name__ == "__main__":
    write_image(Path("/"))
