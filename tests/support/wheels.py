"""An environment with SGLang's official wheel, and enough of its requirements to run it with no GPU."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from sandbox import ROOT

VERSION = "1.0.1"
FOLDER = ROOT / "build" / f"sglang-{VERSION}"
PYTHON = FOLDER / "bin/python"
# For the GPU tests: a quick start, little memory, and no reuse of an earlier request's work.
FRUGAL = [
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--max-total-tokens=4096",
    "--disable-radix-cache",
]
# In place of some that are left out, or that those would have brought.
_ADDED = ("torch==2.13.0", "compressed-tensors", "safetensors", "dill")
# Kernels and what would bring a build of torch for them come to many gigabytes. No parser imports the rest.
_LEFT_OUT = re.compile(
    r"torch|timm|flashinfer|nvidia|nvshmem|cuda|sgl-|sglang-|.*kernels|tilelang|tokenspeed|pynv|.*tensors?$"
    r"|datasets|modelscope|outlines$|py-spy|tml-",
    re.I,
)


def is_installed():
    return (FOLDER / ".installed").exists()


def install():
    subprocess.run([sys.executable, "-m", "venv", "--clear", FOLDER], check=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, "--no-deps", f"sglang=={VERSION}"], check=True)
    (wheel,) = metadata.distributions(name="sglang", path=[str(next(FOLDER.glob("lib/*/site-packages")))])
    needs = [each for each in map(Requirement, wheel.requires) if "extra" not in str(each.marker)]
    wanted = [str(each) for each in needs if not _LEFT_OUT.match(each.name)]
    subprocess.run([*pip, *_ADDED, *wanted], check=True)
    (FOLDER / ".installed").touch()


class WheelError(Exception):
    """What the engine raised."""


class Wheel:
    """Calls the functions of tests/engines/inside/sglang_side.py, in SGLang's environment."""

    def __init__(self, home):
        theirs = ("PYTHON", "SGLANG_", "HF_", "XDG_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)} | {
            "HOME": str(home),
            "PYTHONPYCACHEPREFIX": str(FOLDER / "bytecode"),
            "CUDA_VISIBLE_DEVICES": "",
            # Nothing leaves loopback.
            "HF_HUB_OFFLINE": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # a killed rank would leave it in /dev/shm
        }
        self._process = subprocess.Popen(
            [PYTHON, ROOT / "tests/engines/inside/answer.py"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, function, *arguments, env=None):
        print(json.dumps([function, arguments, env or {}], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"SGLang's process exited with status {self._process.wait()}"
        answer = json.loads(line)
        if "error" in answer:
            raise WheelError(answer["error"])
        return answer["value"]

    def close(self):
        self._process.kill()
        self._process.communicate()
