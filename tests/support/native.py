"""A machine with the stand-in for SGLang on it, for real keepers and launchers to drive."""

import json
import os
import shutil
import struct
import subprocess
import sys
from contextlib import suppress

from tests.support.processes import CLI, Keeper, eventually, free_address, http_get, is_running
from tests.support.stand_in_engines import layout
from weightcache.protocol.status import condition

GPUS = [f"GPU-00000000-0000-0000-0000-00000000000{index}" for index in range(2)]
PROGRAM = [sys.executable, "-m", "sglang.launch_server", "--model-path"]


def write_model(folder, weights=b"base"):
    folder.mkdir(exist_ok=True)
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (folder / "new").write_bytes(struct.pack("<Q", len(header)) + header + weights)
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    return folder


class Machine:
    def __init__(self, root, folder, stack, **release):
        self.folder, self.script, self._stack = folder, root / "script", stack
        self.script.mkdir(parents=True)
        self.model = write_model(root / "model")
        layout.write(root / "site", **release)
        self.env = {
            "PYTHONPATH": os.pathsep.join(
                [str(root / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
            ),
            "NVIDIA_VISIBLE_DEVICES": ",".join(GPUS),
            "STAND_IN_SCRIPT": str(self.script),
            "WEIGHTCACHE_SOCKET_DIR": str(folder),
        }

    def use_real_gpu(self):
        site = self.script.parent / "site"
        shutil.rmtree(site / "cuda")
        (site / "pynvml.py").unlink()
        del self.env["NVIDIA_VISIBLE_DEVICES"]

    def serve(self, *flags, model=None, **env):
        keeper = Keeper(model or self.model, self.folder, "--engine", "sglang", *flags, env=self.env | env)
        return self._stack.enter_context(keeper)

    def launch(self, *words, model=None, own=(), prefix=(), **env):
        launched = Launched([*PROGRAM, model or self.model, *words], own, prefix, self.env | env)
        self._stack.callback(launched.close)
        return launched

    def records(self, kind):
        with suppress(FileNotFoundError):
            lines = (self.script / f"log-{os.getuid()}").read_text().splitlines()
            return [each for each in map(json.loads, lines) if each["kind"] == kind]
        return []

    def running(self, kind):
        return [each["pid"] for each in self.records(kind) if is_running(each["pid"])]

    def set(self, name, text=""):
        (self.script / name).write_text(text)

    def unset(self, name):
        (self.script / name).unlink()


class Launched:
    def __init__(self, command, own, prefix, env):
        self.address = free_address()
        words = [*prefix, *CLI, "launch", *own, "--", *command, "--port", self.address.rpartition(":")[2]]
        self.process = subprocess.Popen(
            [*map(str, words)], env=os.environ | env, stderr=subprocess.PIPE, text=True
        )

    def answer(self):
        def ask():
            assert self.process.poll() is None, self.process.communicate()
            with suppress(OSError):
                code, body = http_get(self.address, "/health")
                return code == 200 and json.loads(body)
            return None

        return eventually(ask)

    def weights(self):
        answer = self.answer()
        assert answer["from"] == "daemon"
        return bytes(answer["weights"])

    def finished(self):
        _, said = self.process.communicate(timeout=120)
        return self.process.returncode, said

    def close(self):
        self.process.kill()
        if not self.process.stderr.closed:
            self.finished()


def verdict(keeper, kind):
    found = condition(keeper.status(), kind)
    return found.status, found.reason


def tallies(keeper):
    return {each.result: each.count for each in keeper.status().tallies}


def serving(machine, keeper, count):
    engines = []
    for index in range(count):
        engines.append(machine.launch())
        eventually(lambda hits=index + 1: tallies(keeper).get("hit") == hits)
    return engines
