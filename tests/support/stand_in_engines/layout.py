"""Installs the stand-in engines, with a stand-in GPU for them, in a folder for PYTHONPATH and PATH."""

import shutil
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_VLLM = """#!{python}
import sys, engines
(engines.daemon if sys.argv[1] == "preload" else engines.server)("vllm", sys.argv[2:])
"""


def write(root, python, vllm="0.35.0", sglang="1.0.1"):
    files = {
        "bin/vllm": _VLLM.format(python=python),
        "sglang/launch_server.py": 'import sys, engines; engines.server("sglang", sys.argv[1:])',
        "sglang/srt/weight_cache/daemon.py": 'import sys, engines; engines.daemon("sglang", sys.argv[1:])',
        f"vllm-{vllm}.dist-info/METADATA": f"Name: vllm\nVersion: {vllm}\n",
        f"sglang-{sglang}.dist-info/METADATA": f"Name: sglang\nVersion: {sglang}\n",
        "cuda/bindings/driver.py": (_HERE.parents[1] / "e2e/stand_in_gpu/driver.py").read_text(),
    }
    for package in ("cuda", "cuda/bindings", "flashinfer", "sglang"):
        files[f"{package}/__init__.py"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "bin/vllm").chmod(0o755)
    for module in ("engines.py", "pynvml.py"):
        shutil.copy(_HERE / module, root)


if __name__ == "__main__":
    write(Path(sys.argv[1]), "/usr/bin/env python3", *sys.argv[2:])
