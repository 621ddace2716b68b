"""From `kill -9` to the first streamed token: a new process, a fork and a standby."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import torch
from huggingface_hub import snapshot_download

from tests.support.models import SMOLLM, byte_tokenizer, save_llama_8b
from tests.support.processes import Keeper, free_address
from tests.support.runners import STREAMING_ENGINE, Logged, run_command, stream

ROWS = {
    "disk": "A new process, from disk",
    "attached": "A new process, attached",
    "fork": "weightcache run",
    "standby": "weightcache run --standby",
    "running": "No kill",
}
QUIET_SECONDS = 1.0


class Restarts:
    def __init__(self, model, scratch, runs):
        self.model, self.scratch, self.runs = model, scratch, runs
        self.port = int(free_address().rpartition(":")[2])
        self.engine = [STREAMING_ENGINE, model, "--host=127.0.0.1", f"--port={self.port}"]
        self.tokens = set()

    def start(self, command):
        log = Path(tempfile.mkdtemp(dir=self.scratch)) / "log"
        return Logged(command, log, {"WEIGHTCACHE_SOCKET_DIR": str(self.scratch / "sockets")})

    def first_token(self, process):
        """The engine that gave it, and when. Asks again at once if the connection fails."""
        while process.process.poll() is None:
            with suppress(ConnectionError):
                answer = stream(self.port, 1)
                engine, token = next(answer), next(answer)
                now = time.perf_counter()
                self.tokens.add(token)
                assert len(self.tokens) == 1, "the engines disagree"
                return engine, now
            time.sleep(0.005)
        raise RuntimeError(process.log())

    def new_processes(self, *flags):
        """Started the moment that the last has gone, with none of a container's delays."""
        command, samples = [sys.executable, *self.engine, *flags], []
        with ExitStack() as stack:
            self.first_token(current := stack.enter_context(self.start(command)))
            for _ in range(self.runs):
                time.sleep(QUIET_SECONDS)
                start = time.perf_counter()
                current.stop(signal.SIGKILL)
                current = stack.enter_context(self.start(command))
                samples.append(self.first_token(current)[1] - start)
        return samples

    def forks(self, standby):
        flags = [f"--max-crashes={self.runs + 1}", *["--standby"] * standby]
        samples, running = [], []
        with self.start(run_command(flags, *self.engine, *["--warm-up"] * standby)) as runner:
            engine, _ = self.first_token(runner)
            for count in range(self.runs):
                runner.found("is warm", (count + 2) * standby)
                time.sleep(QUIET_SECONDS)
                start = time.perf_counter()
                running.append(self.first_token(runner)[1] - start)
                time.sleep(QUIET_SECONDS)
                start = time.perf_counter()
                os.kill(engine, signal.SIGKILL)
                successor, end = self.first_token(runner)
                assert successor != engine
                engine = successor
                samples.append(end - start)
            runner.stop()
        return samples, running

    def measure(self, samples):
        with Keeper(self.model, self.scratch / "sockets", "--autotune=off") as keeper:
            keeper.ready()
            samples["fork"], _ = self.forks(standby=False)
            samples["standby"], samples["running"] = self.forks(standby=True)
            samples["attached"] = self.new_processes()
        samples["disk"] = self.new_processes("--from-disk")


def make_model(scratch):
    if not torch.cuda.is_available():
        return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = pool.submit(save_llama_8b, scratch / "model").result()
    byte_tokenizer().save_pretrained(model)
    os.sync()
    return model


def targets(samples):
    disk, fork, standby = (median(samples[name]) for name in ("disk", "fork", "standby"))
    return {
        f"a fork takes {fork:.2f} s (target: 1 or less)": fork <= 1,
        f"a fork is {disk / fork:.1f} times as fast as a new process (target: 15)": disk / fork >= 15,
        f"a standby takes {standby * 1e3:.0f} ms (target: 100 or less)": standby <= 0.1,
    }


def show(samples, path):
    device = f"{torch.cuda.get_device_name()}, 8B" if torch.cuda.is_available() else f"No GPU, {SMOLLM}"
    machine = f"{device}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "samples": samples}, indent=2))
    print(f"{machine}\n{'Seconds to the first token':<30}{'median':>9}{'least':>9}{'most':>9}")
    for name, label in ROWS.items():
        if name in samples:
            print(f"{label:<30}" + "".join(f"{pick(samples[name]):>9.3f}" for pick in (median, min, max)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench-restart.json"))
    arguments, samples = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        try:
            Restarts(make_model(Path(scratch)), Path(scratch), arguments.runs).measure(samples)
        finally:  # a step that fails loses no earlier figure
            show(samples, arguments.json)
    if not torch.cuda.is_available():
        print("not judged: the targets are for an 8B model on a GPU")
        return
    results = targets(samples)
    for text, met in results.items():
        print("met:   " if met else "MISSED:", text)
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
