"""Keepers and engines on a real GPU, or on the stand-in for one."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.pauses import python_path

MIB = 1 << 20
STAND_IN = pytest.param("stand-in")
any_gpu = pytest.mark.parametrize(
    "gpu", [STAND_IN, *(pytest.param(each, marks=pytest.mark.gpu) for each in ("vmm", "ipc"))], indirect=True
)
# For faults, and for a second GPU.
stand_in_gpu = pytest.mark.parametrize("gpu", [STAND_IN], indirect=True)


class Rig:
    def __init__(self, kind, folder, serve, engine):
        self.folder, self._serve, self._engine = folder, serve, engine
        self._transport = "ipc" if kind == "ipc" else "vmm"
        self._path = [Path(__file__).with_name("stand_in_gpu")] * (kind == "stand-in")
        self._saved = {}
        (folder / "faults").mkdir()

    def save(self, name, mib, value):
        path, content = (
            self.folder / f"{name}.safetensors",
            {"weight": torch.full([mib, MIB // 4], float(value))},
        )
        if self._saved.get(name) != (mib, value):  # so that a second keeper finds its files unchanged
            save_file(content, path)
        self._saved[name] = mib, value
        return path

    def serve(self, sizes, *flags, pause=None):
        """Components of these MiB, whose values count from 1. The first is `model`."""
        first, *others = (self.save(name, mib, value) for value, (name, mib) in enumerate(sizes.items(), 1))
        named = [f"--component={path.stem}={path}" for path in others]
        return self.serve_model(first, *named, *flags, pause=pause)

    def serve_model(self, model, *flags, pause=None):
        if pause and self._path:  # only one sitecustomize runs
            with (pause.folder / "sitecustomize.py").open("a") as hook:
                hook.write((self._path[0] / "sitecustomize.py").read_text())
        env = self.env(*[pause.folder] if pause else [])
        return self._serve(model, "--autotune=off", *flags, transport=self._transport, env=env)

    def engine(self):
        return self._engine(env=self.env())

    def fail(self, name, reason=""):
        (path := self.folder / "faults" / name).write_text(reason)
        return path

    def env(self, *first):
        return {
            "PYTHONPATH": python_path(*first, *self._path),
            "STAND_IN_FAULTS": str(self.folder / "faults"),
        }
