"""One component's build. The keeper gives its steps one by one, as other nodes may have to keep pace."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.registry import SERVERS
from weightcache.engines.stored.job import matching
from weightcache.errors import DeviceError, SettingsError, WeightCacheError
from weightcache.memory import devices
from weightcache.memory.devices import usage
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import close_all
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE
from weightcache.protocol.status import Stage, Tuned, Untuned, tuned, untuned
from weightcache.tuning.caches import software_key
from weightcache_daemon.builder import build, verify
from weightcache_daemon.builder.engine import answers
from weightcache_daemon.builder.engine.ranks import Ranks
from weightcache_daemon.builder.engine.seeds import Seeds
from weightcache_daemon.builder.engine.server import EngineServer
from weightcache_daemon.builder.warmup import sharing
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.settings import Autotune, Config, WarmUp

_POLL_SECONDS = 0.1


class EngineBuild:
    def __init__(
        self, config: Config, warm_up: WarmUp, blank: pb.Manifest, tell: Callable[..., None]
    ) -> None:
        """`blank` has the generation and the source. `tell` takes a `stage` or a `note` for the keeper."""
        self._config, self._warm_up, self._tell = config, warm_up, tell
        self._engine, source = SERVERS[config.engine], blank.fingerprint.source
        self._checkpoint = build.checkpoint_of(config)
        self._digest = ThreadPoolExecutor(1).submit(lambda: config.digest or self._checkpoint.digest())
        model, commit = (source.names[-1], source.revisions[-1]) if source.revisions else (config.path, None)
        self._recipe = Recipe(model, commit, config.engine_args, devices.gpu_ids(config.devices))
        self._written_revision = next(iter(source.revisions), None)
        self._scratch = Path(tempfile.mkdtemp(dir=config.scratch))
        options = dict(writable=config.writable, disk=self._engine.disk_options(self._recipe))
        self._ranks = Ranks(self._scratch / "ranks", [*self._blanks(blank)], options)
        self._environment = {
            "software": software_key(),
            "gpu": str(devices.facts(config.devices[0]).architecture),
        }
        facts = [source.companions, config.engine_args, config.node_rank]
        self._seeds = Seeds(warm_up, self._environment, facts, lambda note: tell(note=note))
        sharing.create(warm_up.folder)  # again, as people clear caches
        self._is_seeded = self._seeds.fetch()
        self._parts: list[str] = []
        self._server: EngineServer | None = None
        # One of each for each start.
        self._answers: list[list[answers.Answers]] = []
        self._tunings: list[list[pb.Tuning]] = []

    def start(self) -> None:
        """The first call loads, and the second attaches. Each leaves the engine running."""
        config, is_first = self._config, not self._tunings
        self._tell(stage=Stage.LOADING if is_first else Stage.PROVING)
        self._ranks.expect()
        start = BuilderStart(
            recipe=self._recipe,
            folder=Path(config.path),
            socket=self._scratch / "server",
            autotune=self._warm_up.autotune != Autotune.OFF,
            nodes=config.nodes,
            node_rank=config.node_rank,
            leader_host=config.leader_host,
            written_revision=self._written_revision,
        )
        launch = self._engine.building(start)
        launch = replace(
            launch, environment={**launch.environment, BUILDER_SOCKET_VARIABLE: str(self._scratch / "ranks")}
        )
        server = self._server = EngineServer(self._engine.dialect.title, launch, start.socket)
        with self._explaining():
            while not all(rank.has_published for rank in self._ranks.all):
                self._pause(server)
                if server.is_healthy() and not all(rank.has_published for rank in self._ranks.all):
                    raise BuilderError("the engine has started without our load format; check its plugins")
            if is_first:
                self._tell(stage=Stage.TUNING)
            if config.node_rank == 0:
                while not server.is_healthy():
                    self._pause(server)
                self._ask(server)

    def read_tuning(self) -> None:
        self._ranks.check()
        self._tunings.append([rank.tuning() for rank in self._ranks.all])

    def stop(self) -> None:
        assert self._server
        self._server.stop()
        self._checkpoint.check_unchanged()
        if len(self._tunings) == 1:
            names = {view.name for rank in self._ranks.all for view in rank.shard.manifest.tensors}
            matching(self._config.writable, names)
            for rank in self._ranks.all:
                verify.add_digests(rank.shard, rank.descriptors)
            return
        # ipc memory cannot be mapped read-only.
        if not all(verify.is_intact(at.shard, ()) for at in self._ranks.all if at.shard.ipc_handles):
            raise SettingsError("the engine writes to its weights; declare those tensors --writable")
        sharing.open_up(self._warm_up.folder)
        self._parts = self._seeds.save()

    def take(self, index: int) -> tuple[pb.ManifestReply, list[int]]:
        rank = self._ranks.all[index]
        manifest, said = rank.shard.manifest, dict(rank.shard.manifest.fingerprint.traits)
        traits = build.traits_of(self._config, self._checkpoint, index, said, self._digest.result())
        manifest.fingerprint.traits.update(traits)
        self._recipe.store(manifest)
        loading, attached = (start[index] for start in self._tunings)
        tuning = pb.Tuning(environment=self._environment, tables=self._parts, profiled=loading.profiled)
        tuning.verdict.CopyFrom(judge_tuning(loading, attached, self._is_seeded))
        manifest.preparation.tuning.CopyFrom(tuning)
        manifests.check(manifest)
        return rank.shard, rank.descriptors

    def _blanks(self, blank: pb.Manifest) -> Iterator[pb.Manifest]:
        for rank, device in enumerate(self._config.devices):
            manifest = pb.Manifest(
                version=manifests.MANIFEST_VERSION, transport=self._config.transport, device=device
            )
            manifest.MergeFrom(blank)
            manifest.key.rank = rank
            yield manifest

    def _pause(self, server: EngineServer) -> None:
        time.sleep(_POLL_SECONDS)
        self._ranks.check()
        server.check_running()

    def _ask(self, server: EngineServer) -> None:
        self._answers.append(
            [self._engine.answers(self._recipe, server.post) for _ in range(answers.REPEATS)]
        )
        answers.check_usable(self._answers[-1])
        if len(self._answers) > 1:
            answers.check_alike(*self._answers)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Once this build holds nothing, what is left on a GPU is what stood in its way."""
        try:
            yield
        except WeightCacheError as error:
            if error.reason != DeviceError.OUT_OF_MEMORY or not self._server:
                raise
            self._server.stop()
            close_all(descriptor for rank in self._ranks.all for descriptor in rank.descriptors)
            if not (holders := usage.describe(self._recipe.gpus)):
                raise
            raise DeviceError(
                f"the GPU has no room: {'; '.join(holders)}; {error}", reason=error.reason
            ) from None


def judge_tuning(loading: pb.Tuning, attached: pb.Tuning, is_seeded: bool) -> pb.Condition:
    """By what the autotuner did in the two starts. `entries` are the lookups that it could answer."""
    if attached.profiled:
        return untuned(Untuned.FAILED, f"an attached engine timed {attached.profiled} tactics again")
    if not (attached.entries or loading.profiled):
        return untuned(Untuned.NOTHING_TO_TUNE, "the engine ran no FlashInfer operation that it tunes")
    if not attached.entries:
        return untuned(
            Untuned.FAILED, "the engine's autotuner left no entry that an attached engine then used"
        )
    origin = Tuned.HERE if loading.profiled else Tuned.SEEDED if is_seeded else Tuned.CACHED
    return tuned(
        origin, f"the builder timed {loading.profiled} tactics, and an attached engine then timed none"
    )
