"""SGLang's restarts in place and its standby on a GPU, beside SGLang from disk."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.bench import vllm_starts
from tests.bench.vllm_starts import report, stop, used_bytes
from tests.sglang.servers import LOCAL, PORTABLE, SMALL, Site, bytes_per_token
from tests.vllm.servers import ON_GPU
from weightcache.protocol.sockets import CACHE_DIR_VARIABLE

# On a CPU, with a tiny --model, this only tries the benchmark itself.
FLAGS = PORTABLE if ON_GPU else SMALL
GIB = 1 << 30


class Bench(vllm_starts.Bench):
    def __init__(self, scratch, samples, arguments):
        super().__init__(scratch, "small", samples, arguments.model)
        self.site = Site(scratch / "sglang", Path(arguments.cache_dir or scratch / "caches"), **LOCAL)
        self.flags, self.runs = [*FLAGS, *arguments.flags], arguments.runs
        self.idle = self.cached = used_bytes()

    def build(self):
        keeper = self.site.keeper(self.model, self.flags).ready()
        self.note_build(keeper, self.idle)
        self.cached = used_bytes()
        return keeper

    def restarts(self):
        server = self._start("run", "run", f"--max-crashes={self.runs + 1}")
        for count in range(2, self.runs + 2):
            server.await_spare(2)
            self._crash("restart", server, warm_ups=count)

    def takeovers(self):
        server = self._start("active", "run", "--standby", f"--max-crashes={self.runs + 1}")
        kv_bytes = server.capacity() * bytes_per_token(self.model)
        self.note("active_kv_gib", kv_bytes / GIB)
        for count in range(1, self.runs + 1):
            server.await_standby(count)
            self.note("beside_kv_gib", (used_bytes() - self.cached - kv_bytes) / GIB)
            self._crash("standby", server, warm_ups=count + 1)

    def from_disk(self):
        self._start("disk")

    def attempt(self, part, seconds, below):
        """A part that fails or stalls does not cost the others their samples."""
        self._server = None
        signal.alarm(seconds)
        try:
            part()
            self.keep("finished", 1)
        except Exception:
            traceback.print_exc()
            self.keep("finished", 0)
        finally:
            signal.alarm(0)
        stop(*filter(None, [self._server]), below=below + GIB)

    def _start(self, name, *through):
        server = self._server = self.site.server(self.model, self.flags, through)
        self._serves(name, server, server.began, warm_ups=1)
        return server

    def _crash(self, name, server, warm_ups):
        scheduler, began = server.schedulers()[0], time.monotonic()
        scheduler.kill()
        self._serves(name, server, began, warm_ups)

    def _serves(self, name, server, began, warm_ups):
        server.first_token()
        self.note(f"{name}_s", time.monotonic() - began)
        # In one batch with SGLang's warm-up, an answer would have its sums taken in another order.
        server.until(lambda: server.log.count("ready to roll") >= warm_ups)
        self._check(server)
        self.note(f"{name}_kv_tokens", server.capacity())


def measure(bench, seconds):
    """The disk comes last, so that it finds warm compile caches and the whole GPU."""
    keeper = bench.build()
    for part in (bench.restarts, bench.takeovers):
        bench.attempt(part, seconds, below=bench.cached)
    stop(keeper, below=bench.idle + GIB)
    for _ in range(bench.runs):
        bench.attempt(bench.from_disk, seconds, below=bench.idle)


def judge(samples):
    def of(name, summary=median):
        return summary(samples.get(f"small.{name}") or [float("nan")])

    rows = [
        ("kill -9 under run, against disk", of("disk_s") / of("restart_s"), 2, None),
        ("A standby's first token after kill -9 (s)", of("standby_s", max), None, 1),
        ("KV caches' worth that both servers hold", 1 + of("beside_kv_gib") / of("active_kv_gib"), None, 1.5),
        ("KV capacity, against disk", of("run_kv_tokens") / of("disk_kv_tokens"), 0.99, None),
        ("KV capacity after a restart", of("restart_kv_tokens", min) / of("disk_kv_tokens"), 0.99, None),
        ("KV capacity that a takeover keeps", of("standby_kv_tokens", min) / of("active_kv_tokens"), 1, None),
        ("GPU memory beyond the weights (MiB)", of("overhead_mib"), None, 16),
        ("Answers that are identical", of("identical", min), 1, None),
        ("Parts that ran to their end", of("finished", min), 1, None),
    ]
    return report(rows)


def give_up(*_):
    raise RuntimeError("this part has taken longer than --limit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder, in place of the random weights")
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--limit", type=int, default=0, help="the seconds after which a part is given up")
    parser.add_argument("--cache-dir", default=os.environ.get(CACHE_DIR_VARIABLE), help="for compile caches")
    parser.add_argument("--json", type=Path, default=Path("build/bench-sglang.json"))
    parser.add_argument("flags", nargs="*", help="after --, more flags for every SGLang")
    arguments, samples = parser.parse_args(), defaultdict(list)
    if not (ON_GPU or arguments.model):
        return "this needs an NVIDIA GPU with 80 GB, or else --model FOLDER"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the samples so far are saved
    signal.signal(signal.SIGALRM, give_up)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        bench = Bench(Path(scratch), samples, arguments)
        with bench.site:
            try:
                measure(bench, arguments.limit)
            finally:
                bench.save(arguments.json, arguments.json.with_suffix(".log"))
    return not judge(samples)


if __name__ == "__main__":
    sys.exit(main())
