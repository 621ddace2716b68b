"""vLLM's starts and restarts on a GPU, each beside vLLM from disk and `vllm preload`."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from tests.bench import vllm_crashes, vllm_rollouts
from tests.support import gpu, models
from tests.support.kinds import evict
from tests.support.processes import eventually, free_address, http_get, memory_mib
from tests.vllm.checkpoints import save_packed_experts, write_tokenizer
from tests.vllm.servers import EARLIER, EXTENSIBLE, ON_GPU, Process, Site
from weightcache.protocol.status import served_bytes, stage_seconds

MODELS = dict(
    small=models.save_llama_8b,
    large=partial(models.save_random_llama, **models.LLAMA_60GB),
    experts=save_packed_experts,
    rollouts=models.save_llama_8b,
)
# On a CPU, with a tiny --model, this only tries the benchmark itself.
FLAGS = [] if ON_GPU else EXTENSIBLE
used_bytes = gpu.used_bytes if ON_GPU else int


class Bench:
    def __init__(self, scratch, part, samples, model):
        self._part, self._samples, self._answers = part, samples, []
        self.site, self.model = Site(scratch / part, scratch / "caches"), model or scratch / "model"
        if model:
            return
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that no CUDA context stays
            pool.submit(MODELS[part], self.model).result()
        models.edit_json(self.model / "config.json", max_position_embeddings=8192)
        write_tokenizer(self.model)

    def note(self, name, value):
        self.keep(name, value)
        print(f"{self._part}.{name}: {value:.6g}", flush=True)

    def keep(self, name, value):
        self._samples[f"{self._part}.{name}"].append(value)

    def build(self):
        idle, keeper = used_bytes(), self.site.keeper(self.model, FLAGS)
        with self._peak("builder_host_mib", keeper):
            keeper.ready()
        self.note_build(keeper, idle)
        return keeper

    def note_build(self, keeper, idle):
        status = keeper.status()
        for stage, seconds in stage_seconds(status).items():
            self.note(f"stage_{stage.lower()}_s", seconds)
        self.note("weights_gb", served_bytes(status) / 1e9)
        self.note("overhead_mib", self._beyond_the_weights(idle))

    def save(self, samples_file, log_file):
        samples_file.write_text(json.dumps(self._samples, indent=1))
        logs = sorted(self.site.folder.glob("*.log"), key=lambda path: int(path.stem))
        log_file.write_bytes(b"\n".join(map(Path.read_bytes, logs)))

    def start(self, name, arguments=(), through=(), under_load=False):
        """Leaves it running."""
        server = self.site.server(self.model, [*FLAGS, *arguments], through)
        with self._peak(f"{name}_host_mib", server):
            server.complete(1)
            self.note(f"{name}_s", time.monotonic() - server.began)
        self._check(server)
        self.note(
            f"{name}_kv_tokens", int(re.findall(r"KV cache size: ([\d,]+)", server.log)[-1].replace(",", ""))
        )
        self.note(f"{name}_kv_gib", float(re.findall(r"KV cache to \d+ blocks \((\S+)", server.log)[0]))
        if under_load:
            _, *later = (vllm_crashes.throughput(server) for _ in range(4))  # the first loads kernels
            for each in later:
                self.note(f"{name}_tokens_per_s", each)
        return server

    def kill_core(self, server):
        core, began = server.pid_of("EngineCore"), time.monotonic()
        os.kill(core, signal.SIGKILL)
        server.complete(1)
        self.note("restart_s", time.monotonic() - began)
        assert server.pid_of("EngineCore") != core
        self._check(server)

    @contextmanager
    def preloaded(self):
        """Gives the arguments of an engine that attaches to `vllm preload`."""
        (folder := self.site.folder / "p").mkdir(0o700)
        idle, address = used_bytes(), free_address()
        flags = ["backend=vmm_ipc", f"socket-dir={folder}", "health-host=127.0.0.1"]
        flags = [f"--weight-cache-{each}" for each in (*flags, f"health-port={address.rpartition(':')[2]}")]
        daemon = self.site.start(Process, ["vllm", "preload", f"--model={self.model}", *flags])

        def is_healthy():
            with suppress(OSError):
                return http_get(address, "/health")[0] == 200

        daemon.until(is_healthy)
        self.note("preload_overhead_mib", self._beyond_the_weights(idle))
        options = json.dumps(dict(socket_dir=str(folder), fallback=False))
        yield ["--load-format=ipc_cache", f"--model-loader-extra-config={options}"]
        daemon.kill()

    def _check(self, server):
        self._answers.append(server.answer())
        self.keep("answers", self._answers[-1])
        self.note("identical", self._answers[-1] == self._answers[0])

    def _beyond_the_weights(self, idle):
        stored = sum(path.stat().st_size for path in self.model.glob("*.safetensors"))
        return (used_bytes() - idle - stored) / gpu.MIB

    @contextmanager
    def _peak(self, name, process):
        """Of the whole tree, without the page cache. Pages that forks share count once for each."""
        done, totals = threading.Event(), [0]

        def watch():
            while not done.wait(0.5):
                with suppress(OSError, TypeError):  # a process has just ended
                    pids = [each.pid for each in process.tree()]
                    totals.append(
                        sum(memory_mib(pid, kind) for pid in pids for kind in ("RssAnon", "RssShmem"))
                    )

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()
        self.note(name, max(totals))


def small(bench, runs, parts):
    """Both parts share one build, and the same starts from disk."""
    idle, keeper = used_bytes() + gpu.MIB * 1024, bench.build()
    cached = used_bytes() + gpu.MIB * 1024
    if "starts" in parts:
        for _ in range(runs):
            stop(bench.start("launch", through=["launch"], under_load=True), below=cached)
        server = bench.start("run", through=["run", f"--max-crashes={runs + 2}"])
        for _ in range(runs):
            bench.kill_core(server)
        vllm_crashes.through_a_crash(bench, "fork", server)
        stop(server, below=cached)
    if "crashes" in parts:
        stop(vllm_crashes.with_a_standby(bench, runs), below=cached)
    stop(keeper, below=idle)
    for _ in range(runs):
        from_disk(bench, parts, idle)
    if "starts" in parts:
        with bench.preloaded() as arguments:
            for _ in range(runs):
                bench.start("preload", arguments).kill()


def from_disk(bench, parts, idle):
    server = bench.start("disk", under_load="starts" in parts)
    if "crashes" in parts:
        vllm_crashes.at_rest(bench, "disk", server, 2)
        vllm_crashes.through_a_crash(bench, "disk", server)
    stop(server, below=idle)


def experts(bench, runs, _):
    small(bench, runs, ["crashes"])


def large(bench, *_):
    """With none of the model in the page cache. A second disk start shows whether vLLM repeats itself."""
    evict(bench.model)
    idle, keeper = used_bytes() + gpu.MIB * 1024, bench.build()
    evict(bench.model)
    bench.kill_core(server := bench.start("run", through=["run"]))
    stop(server, keeper, below=idle)
    for _ in range(2):
        evict(bench.model)
        stop(bench.start("disk"), below=idle)


def stop(*processes, below):
    for each in processes:
        each.kill()
    eventually(lambda: used_bytes() < below)


PARTS = dict(starts=small, crashes=small, experts=experts, large=large, rollouts=vllm_rollouts.rollouts)


def start_targets(of):
    first, *later = of("launch_s", list)
    return [
        ("A new process, against disk", of("disk_s") / of("launch_s"), 1.3, None),
        ("A new process, against vllm preload", of("preload_s") / of("launch_s"), 1, None),
        ("kill -9 under run, against disk", of("disk_s") / of("restart_s"), 2.2, None),
        ("The first engine, against later ones", first / median(later), None, 1.15),
        ("Streams that failed, with no standby", of("fork_failed", sum), None, 0),
        ("Answers that are identical", of("identical", min), 1, None),
        ("GPU memory beyond the weights (MiB)", of("overhead_mib"), None, 16),
        ("KV capacity, against disk", of("launch_kv_tokens") / of("disk_kv_tokens"), 0.99, None),
        ("Throughput, against disk", of("launch_tokens_per_s") / of("disk_tokens_per_s"), 0.99, None),
        ("Builder's host memory over vLLM's (MiB)", of("builder_host_mib") - of("disk_host_mib"), None, 2048),
    ]


def large_targets(of):
    return [("Answers of the large model that are identical", of("identical", min), 1, None)]


TARGETS = dict(starts=start_targets, large=large_targets, rollouts=vllm_rollouts.targets)


def judge(samples, part):
    targets = TARGETS.get(part, vllm_crashes.targets)
    return report(targets(lambda name, summary=median: summary(samples[f"{PARTS[part].__name__}.{name}"])))


def report(rows):
    """Each has a name, a value, and its least or its most. Says whether all are met."""
    verdicts = [value >= least if most is None else value <= most for _, value, least, most in rows]
    for (name, value, least, most), is_met in zip(rows, verdicts, strict=True):
        target = f"at least {least}" if most is None else f"at most {most}"
        print(f"{'met   ' if is_met else 'MISSED'} {name}: {value:.3f} ({target})")
    return all(verdicts)


def main():
    parser, usual = argparse.ArgumentParser(description=__doc__), ["starts", "crashes", "experts", "large"]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=usual, help="large is of 60 GB")
    parser.add_argument("--model", type=Path, help="a folder, in place of the random weights")
    parser.add_argument("--runs", type=int, choices=range(2, 10), default=3)
    parser.add_argument("--json", type=Path, default=Path("build/bench-vllm.json"))
    arguments, samples = parser.parse_args(), defaultdict(list)
    if not (ON_GPU or (arguments.model and {*arguments.parts} <= {"crashes", "rollouts"})):
        return "this needs an NVIDIA GPU with 80 GB, or else --parts crashes rollouts --model FOLDER"
    if "rollouts" in arguments.parts and not EARLIER.exists():
        return f"the rollouts need an earlier release in {EARLIER}; run `make earlier-vllm`"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the samples so far are saved
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for measure in dict.fromkeys(map(PARTS.get, arguments.parts)):
        part = measure.__name__
        with tempfile.TemporaryDirectory(prefix="wc") as scratch:
            bench = Bench(Path(scratch), part, samples, arguments.model)
            try:
                with bench.site:
                    measure(bench, arguments.runs, arguments.parts)
            finally:
                bench.save(arguments.json, arguments.json.with_suffix(f".{part}.log"))
    return not all([judge(samples, part) for part in arguments.parts])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
