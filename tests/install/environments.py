"""Virtual environments that know nothing of this checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

ENGINE_EXTRAS = "daemon,transformers"
_LEAKS = ("PYTHON", "PYTEST_", "VIRTUAL_ENV")


@dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def create(cls, folder, python=sys.executable):
        subprocess.run([python, "-I", "-m", "venv", folder], check=True)
        return cls(folder)

    @property
    def options(self):
        """For subprocess: as in a shell that has activated it, away from the checkout."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_LEAKS)}
        path = f"{self.folder / 'bin'}:{kept['PATH']}"
        return dict(env=kept | {"PATH": path}, cwd=self.folder, text=True)

    def command(self, program, *arguments):
        """Its own program, never one that is further along PATH."""
        return [str(self.folder / "bin" / program), *map(str, arguments)]

    def run(self, *command):
        done = subprocess.run(self.command(*command), capture_output=True, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", "--prefer-binary", *requirements)

    def has(self, module):
        code = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]) is not None)"
        return self.run("python", "-c", code, module) == "True\n"


def requirement(url, extras):
    return f"weightcache[{extras}] @ {url}"


def torch_in_use():
    """pip takes the newest torch unless told, which is gigabytes more where a CPU build is at hand."""
    return f"torch=={torch.__version__.partition('+')[0]}"
