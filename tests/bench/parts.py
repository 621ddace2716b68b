"""The parts of `make bench`. Each measures WeightCache in turns with its peers."""

import math
import os
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec

from tests.bench import fills, kernels, pipeline, probes
from tests.bench.harness import Harness, Model
from tests.bench.pools import FORK, NewProcesses, in_a_fork
from tests.bench.restart import Restarts
from tests.support import models
from tests.support.gpu import MIB, used_bytes
from tests.support.keys import keyed
from tests.support.processes import Keeper, eventually, free_address, memory_mib
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import stage_seconds
from weightcache_daemon.cli.keeper_commands import command

PARTS = ("fill", "attach", "many", "restart", "tokens", "cold", "large", "start", "tuning", "wake", "auto")
# InstantTensor's settings, of which each part takes the fastest.
WARM = [
    ("MMAP", {}),
    ("MMAP", {"concurrency": 16}),
    ("MMAP", {"chunk_size": 4 * MIB}),
    ("URING_BUFFERED", {}),
]
COLD = [("URING", {}), ("URING", {"io_depth": 32}), ("AIO", {"io_depth": 32}), ("URING_BUFFERED", {})]


class Bench(Harness):
    def fill(self):
        model = self.model
        self._fills(model, WARM)
        for _ in range(self.runs):
            best = self.peer_settings[self._part]
            self._note("peer_plain_s", model.check(*in_a_fork(fills.instant, model.path, *best)))
            self._fill("fill_transformers_s", model, "transformers")
            for row, load in ("from_pretrained_s", fills.from_pretrained), ("load_file_s", probes.load_files):
                self._note(row, model.check(*self._as_builder(load, model.path)))
            self._note("pinned_s", in_a_fork(fills.pinned, model.size))

    def cold(self):
        model = Model(min(self.model.path.glob("*.safetensors")))

        def evict():
            with model.path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        self._fills(model, COLD, evict)
        Model(model.path)

    def attach(self):
        self._attaches(self.model, "vmm", "ipc", "torch")

    def many(self):
        (folder := self.scratch / "many").mkdir()
        in_a_fork(models.save_many_tensors, folder / "model.safetensors", 20_000)
        self._attaches(Model(folder), "vmm", "torch")

    def restart(self):
        self._extend(Restarts(self.model.path, self.scratch, self.runs).measure("fork", "standby", "disk"))

    def tokens(self):
        with self._keeper(self.model, "transformers") as keeper:
            self._extend(
                in_a_fork(kernels.attached_and_private, keeper.ready().folder, 3 * self.runs).items()
            )

    def large(self):
        models.save_sparse_llama_60gb(path := self.scratch / "large")
        models.byte_tokenizer().save_pretrained(path)
        model = Model(path)
        self._fills(model, WARM)
        self._fill("fill_transformers_s", model, "transformers")
        self._attaches(model, "vmm")
        self._extend(Restarts(path, self.scratch, self.runs).measure("fork", "standby"))
        (path / "model.safetensors").unlink()

    def start(self):
        for _ in range(self.runs):
            for engine in ("safetensors", "transformers"):
                with self._keeper(self.model, engine) as keeper:
                    times = stage_seconds(keeper.ready().status())
                    self._note_overhead(self.model, "vmm")
                self._note("stage_s", times["Filling"])
                self._note(f"ready_{engine}_s", sum(times.values()))
                self._settle()

    def tuning(self):
        """Once each, as the first two compile."""
        if not find_spec("flashinfer"):
            print("skipped: tuning, for want of flashinfer-python")
            return
        first, second = (tempfile.mkdtemp(dir=self.scratch) for _ in range(2))
        address, env = free_address(), keyed()

        def tuned(engine, *flags):
            return self._keeper(self.model, engine, "--autotune=required", "--cache-dir", *flags, env=env)

        def note(keeper, reason):
            status = keeper.ready().status()
            assert status.shards[0].tuning.verdict.reason == reason
            self._note(f"{reason.lower()}_s", stage_seconds(status)["Tuning"])
            return status

        with tuned("safetensors", first, "--status-address", address) as keeper:
            self._note("workspace_mib", note(keeper, "Tuned").shards[0].clean_up.before_bytes / MIB)
            self._note_overhead(self.model, "vmm")
            with tuned("safetensors", second, "--seed-from", address) as seeded:
                note(seeded, "Seeded")
        with tuned("safetensors", first) as keeper:
            note(keeper, "Cached")

    def wake(self):
        model, everything = self.model, pb.Components()
        with self._keeper(model, "safetensors") as keeper:
            folder = SocketDir(keeper.ready().folder)
            for _ in range(self.runs):
                (parked,) = command(folder, pb.LeaseFrame(park=everything))
                self._note("parked_mib", (used_bytes() - self.idle_bytes) / MIB)
                (woken,) = command(folder, pb.LeaseFrame(wake=everything))
                self._note("park_s", parked.move.copy_seconds)
                self._note("wake_s", woken.move.copy_seconds)
                self._note("worker_s", woken.move.start_seconds)
                self._note("pinned_s", in_a_fork(fills.pinned, model.size))
            model.check(*in_a_fork(probes.attach, keeper.folder))
            model.check(*in_a_fork(fills.instant, model.path, *WARM[0]))

    def auto(self):
        (model, *components), example = in_a_fork(pipeline.save, self.scratch / "pipeline")
        measuring = [
            f"--warmup={example}:warm_up",
            f"--workload={pipeline.SIDE**2}",
            f"--probe-size={pipeline.PROBE_SIDE**2}",
            f"--gpu-memory={pipeline.CAP_BYTES}",
        ]
        with ExitStack() as stack:
            keepers = {}
            for kind, tier in {pipeline.UNCAPPED: "gpu", "host": "host", "auto": "auto"}.items():
                tiers = [f"--tier={name}={tier}" for name in ("model", "text_encoder", "vae")]
                flags = *components, *tiers, "--autotune=off", *measuring * (kind == "auto")
                keepers[kind] = stack.enter_context(Keeper(model, tempfile.mkdtemp(dir=self.scratch), *flags))
            folders = {kind: keeper.ready().folder for kind, keeper in keepers.items()}
            status = keepers["auto"].status()
            print(status.placement.message, flush=True)
            samples, images = in_a_fork(pipeline.compare, example, folders, self.runs)
            print(keepers["auto"].stop().stdout)
        self._extend(samples.items())
        self._note("estimated_mib", status.placement.estimated_bytes / MIB)
        self._note(
            "error_percent",
            100 * abs(self.samples["auto.estimated_mib"][0] / max(samples["auto_peak_mib"]) - 1),
        )
        assert set(status.placement.tiers.values()) == {"GPU", "Host"}, "the cap should split the components"
        assert len(images) == 1, f"the images differ: {[*images.values()]}"

    def _fills(self, model, candidates, before=lambda: None):
        def peer(settings):
            """On some CPUs it gains as much as we do from a builder's settings for glibc."""
            before()
            return model.check(*self._as_builder(fills.instant, model.path, *settings))

        def trial(settings):
            try:
                seconds = peer(settings)
            except RuntimeError as error:  # not every kernel has every back end
                print(f"InstantTensor cannot use {settings}: {error}")
                return math.inf
            print(f"InstantTensor takes {seconds:.3f} s with {settings}")
            return seconds

        best = self.peer_settings[self._part] = min(candidates, key=trial)
        for _ in range(self.runs):
            before()
            self._fill("fill_s", model, "safetensors")
            self._note("peer_s", peer(best))

    def _fill(self, row, model, engine):
        seconds, sums, digest, peak = self._as_builder(fills.ours, model.path, engine)
        assert digest == model.digest, "the fill's digest is not the host's"
        self._note(row, model.check(seconds, sums))
        self._note("builder_mib", peak)

    def _attaches(self, model, *ways):
        processes, sources = NewProcesses(len(ways) * self.runs), {}
        with ExitStack() as stack:
            for way in ways:
                before = used_bytes()
                sources[way] = self._offer(model, way, stack)
                self._note_overhead(model, way, before)
            for _ in range(self.runs):
                for way, source in sources.items():
                    self._note(f"{way}_ms", 1e3 * model.check(*processes.run(*source)))
        self._settle()

    def _offer(self, model, way, stack):
        """Gives the probe that takes the model, and where it does so."""
        if way != "torch":
            keeper = stack.enter_context(self._keeper(model, "safetensors", transport=way)).ready()
            stack.callback(lambda: self._note("keeper_mib", memory_mib(keeper.process.pid, "VmRSS")))
            return probes.attach, keeper.folder
        address = os.path.join(tempfile.mkdtemp(dir=self.scratch), "peer.sock")
        exporter = FORK.Process(target=probes.torch_export, args=(model.path, address, self.runs))
        exporter.start()
        stack.callback(exporter.join)
        stack.callback(exporter.kill)
        eventually(lambda: os.path.exists(address))
        return probes.torch_import, address
