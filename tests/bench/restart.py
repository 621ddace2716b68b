"""From `kill -9` to the first streamed token: a new process, a fork and a standby."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from tests.bench import report
from tests.support.models import SMOLLM, byte_tokenizer, save_llama_8b
from tests.support.processes import Keeper, free_address
from tests.support.runners import STREAMING_ENGINE, Logged, run_command, stream

QUIET_SECONDS = 0.5


class Restarts:
    def __init__(self, model, scratch, runs):
        self.model, self.scratch, self.runs = model, scratch, runs
        self.port = int(free_address().rpartition(":")[2])
        self.engine = [STREAMING_ENGINE, model, "--host=127.0.0.1", f"--port={self.port}"]
        self.sockets, self.tokens = tempfile.mkdtemp(dir=scratch), set()

    def start(self, command):
        log = Path(tempfile.mkdtemp(dir=self.scratch)) / "log"
        return Logged(command, log, {"WEIGHTCACHE_SOCKET_DIR": self.sockets})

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

    def measure(self, *ways):
        """Yields each row with its samples."""
        with Keeper(self.model, self.sockets, "--autotune=off") as keeper:
            keeper.ready()
            if "fork" in ways:
                yield "fork_s", self.forks(standby=False)[0]
            if "standby" in ways:
                yield from zip(("standby_s", "running_s"), self.forks(standby=True), strict=True)
            if "attached" in ways:
                yield "attached_s", self.new_processes()
        if "disk" in ways:
            yield "disk_s", self.new_processes("--from-disk")


def make_model(scratch):
    if not torch.cuda.is_available():
        return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = pool.submit(save_llama_8b, scratch / "model").result()
    byte_tokenizer().save_pretrained(model)
    os.sync()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench-restart.json"))
    arguments, samples = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        restarts = Restarts(make_model(Path(scratch)), Path(scratch), arguments.runs)
        try:
            for row, found in restarts.measure("fork", "standby", "attached", "disk"):
                samples[f"restart.{row}"] = found
        finally:  # a step that fails loses no earlier figure
            report.show(samples, "restart")
            report.save(samples, arguments.json)
    if torch.cuda.is_available():
        sys.exit(not report.judge(samples))
    print(f"not judged: this is {SMOLLM}, and the targets are for an 8B model on a GPU")


if __name__ == "__main__":
    main()
