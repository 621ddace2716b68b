"""Attach, fill, memory overhead and tuning on an 8B-shaped model, each beside its baseline."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

from tests.bench import kernels, probes
from tests.support.gpu import MIB, used_bytes
from tests.support.models import save_llama_8b
from tests.support.processes import Keeper, eventually, free_address
from weightcache.checkpoints.checkpoint import open_checkpoint
from weightcache.checkpoints.files import select
from weightcache.protocol.status import stage_seconds

SPAWN = multiprocessing.get_context("spawn")
ROWS = {
    "attach_vmm_ms": "Attach, vmm (ms)",
    "attach_ipc_ms": "Attach, ipc (ms)",
    "attach_torch_ms": "  torch's per-tensor CUDA IPC (ms)",
    "fill_safetensors_s": "Fill, safetensors engine (s)",
    "fill_transformers_s": "Fill, transformers engine (s)",
    "load_file_s": "  safetensors.torch.load_file (s)",
    "ready_safetensors_s": "Keeper's start to Ready, safetensors engine (s)",
    "ready_transformers_s": "Keeper's start to Ready, transformers engine (s)",
    "overhead_vmm_mib": "GPU memory beyond the weights, vmm (MiB)",
    "overhead_ipc_mib": "GPU memory beyond the weights, ipc (MiB)",
    "overhead_torch_mib": "  torch's per-tensor CUDA IPC (MiB)",
    "tuning_tuned_s": "Tuning, on an empty cache folder (s)",
    "tuning_seeded_s": "Tuning, seeded into an empty folder (s)",
    "tuning_cached_s": "Tuning, on a filled folder (s)",
    "workspace_mib": "GPU memory that the clean-up frees (MiB)",
    **kernels.ROWS,
}


class NewProcesses:
    """Each runs one function. All start ahead and then sleep, as their imports take most of the time."""

    def __init__(self, count):
        self._pools = [ProcessPoolExecutor(1, SPAWN, probes.import_ahead) for _ in range(count)]
        self._imports = [pool.submit(os.getpid) for pool in self._pools]

    def wait(self):
        for each in self._imports:
            each.result()

    def run(self, function, *arguments):
        with self._pools.pop(0) as pool:
            return pool.submit(function, *arguments).result()


class Bench:
    def __init__(self, scratch, runs):
        self.scratch, self.runs = scratch, runs
        self.processes = NewProcesses(3 + 4 * runs)
        self.model = self.processes.run(save_llama_8b, scratch / "model")
        self.processes.wait()
        os.sync()  # or writing it back would compete with the first runs
        self.weight_bytes = sum(tensor.size for tensor in open_checkpoint(select(self.model)).tensors)
        self.checksums = self.processes.run(probes.load_files, self.model)[1]  # also warms the page cache
        self.idle_bytes = used_bytes()
        self.samples = defaultdict(list)

    def probe(self, name, scale, function, argument):
        seconds, checksums = self.processes.run(function, argument)
        assert checksums == self.checksums, f"{name} saw other weights"
        self.samples[name].append(seconds * scale)

    def keeper(self, engine, transport, *flags, **options):
        # A new folder, or it would first wait for engines of the last keeper to hand their weights back.
        folder = tempfile.mkdtemp(dir=self.scratch)
        flags = "--engine", engine, "--transport", transport, *(flags or ("--autotune", "off"))
        return Keeper(self.model, folder, *flags, **options)

    def note_overhead(self, name):
        self.samples[f"overhead_{name}_mib"].append(
            (used_bytes() - self.idle_bytes - self.weight_bytes) / MIB
        )

    def settle(self):
        eventually(lambda: used_bytes() <= self.idle_bytes)

    def fills(self):
        for _ in range(self.runs):
            for engine in ("safetensors", "transformers"):
                with self.keeper(engine, "vmm") as keeper:
                    times = {each.stage: each.seconds for each in keeper.ready().status().stage_times}
                    self.note_overhead("vmm")
                self.samples[f"fill_{engine}_s"].append(times["Filling"])
                self.samples[f"ready_{engine}_s"].append(sum(times.values()))
                self.settle()
            self.probe("load_file_s", 1, probes.load_files, self.model)
            self.settle()

    def attaches(self):
        for transport in ("vmm", "ipc"):
            with self.keeper("safetensors", transport) as keeper:
                keeper.ready()
                self.note_overhead(transport)
                for _ in range(self.runs):
                    self.probe(f"attach_{transport}_ms", 1e3, probes.attach, keeper.folder)
            self.settle()

    def torch_attaches(self):
        address = str(self.scratch / "peer.sock")
        exporter = SPAWN.Process(target=probes.torch_export, args=(self.model, address, self.runs))
        exporter.start()
        try:
            eventually(lambda: os.path.exists(address))
            self.note_overhead("torch")
            for _ in range(self.runs):
                self.probe("attach_torch_ms", 1e3, probes.torch_import, address)
        finally:
            exporter.kill()
            exporter.join()

    def tuning(self):
        """Once each, as the first two compile."""
        first, second = (tempfile.mkdtemp(dir=self.scratch) for _ in range(2))
        address, env = free_address(), {"WEIGHTCACHE_SEED_TOKEN": "bench"}

        def tuned(engine, *flags):
            return self.keeper(engine, "vmm", "--autotune", "required", "--cache-dir", *flags, env=env)

        def note(keeper, reason):
            status = keeper.ready().status()
            assert status.shards[0].tuning.verdict.reason == reason
            self.samples[f"tuning_{reason.lower()}_s"].append(stage_seconds(status)["Tuning"])
            return status

        with tuned("safetensors", first, "--status-address", address) as keeper:
            clean_up = note(keeper, "Tuned").shards[0].clean_up
            self.samples["workspace_mib"].append(clean_up.before_bytes / MIB)
            self.note_overhead("vmm")
            with tuned("safetensors", second, "--seed-from", address) as seeded:
                note(seeded, "Seeded")
        with tuned("safetensors", first) as keeper:
            note(keeper, "Cached")
        with tuned("transformers", first) as keeper:
            self.samples.update(self.processes.run(kernels.compare, keeper.ready().folder, self.runs))
        self.settle()


def targets(samples):
    attach = median(samples["attach_torch_ms"]) / median(samples["attach_vmm_ms"])
    fill = median(samples["load_file_s"]) / median(samples["fill_safetensors_s"])
    overhead = max(samples["overhead_vmm_mib"])
    return {
        f"attach is {attach:.2f} times as fast as torch's IPC (target: above 1)": attach > 1,
        f"fill is {fill:.2f} times as fast as load_file (target: 3 or more)": fill >= 3,
        f"vmm takes {overhead:.1f} MiB beyond the weights (target: 16 or less)": overhead <= 16,
    }


def show(bench, path):
    machine = (
        f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    )
    report = {"machine": machine, "weight_bytes": bench.weight_bytes, "samples": bench.samples}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=2))
    print(f"{machine}; {bench.weight_bytes / 1e9:.2f} GB of weights")
    print(f"{'':<50}{'median':>9}{'least':>9}{'most':>9}")
    for name, label in ROWS.items():
        if samples := bench.samples.get(name):
            print(f"{label:<50}" + "".join(f"{pick(samples):>9.2f}" for pick in (median, min, max)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need an NVIDIA GPU with 24 GB or more, and a CUDA build of torch")
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        bench = Bench(Path(scratch), arguments.runs)
        try:
            bench.fills()
            bench.attaches()
            bench.torch_attaches()
            if find_spec("flashinfer"):
                bench.tuning()
            else:
                print("skipped: tuning, for want of flashinfer-python")
        finally:  # a step that fails loses no earlier figure
            show(bench, arguments.json)
    results = targets(bench.samples)
    for text, met in results.items():
        print("met:   " if met else "MISSED:", text)
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
