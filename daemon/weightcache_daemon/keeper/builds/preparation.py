"""The stages between the fill and `Ready`: place, tune, warm up, clean up."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain

from weightcache.engines.registry import SERVERS
from weightcache.errors import WeightCacheError
from weightcache.memory.devices import gpu_ids
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import engine_of
from weightcache.protocol.status import Stage, Untuned, shard_name, untuned
from weightcache.tasks import all_of, in_time
from weightcache.tuning.caches import entries_in, key_of, software_key
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.keeper.builds import cleanup
from weightcache_daemon.keeper.builds.pool import BuilderPool
from weightcache_daemon.keeper.builds.warming import Warmer
from weightcache_daemon.keeper.placement.capacities import Capacities
from weightcache_daemon.keeper.placement.placer import Placer
from weightcache_daemon.keeper.report import LOADED, autotuned
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Autotune, Config, WarmUp, to_json

log = logging.getLogger(__name__)

_HOST_TIER = untuned(Untuned.HOST_TIER, "the weights are in the host tier, which is not tuned")


def _is_tuned_by_its_engine(shard: Shard) -> bool:
    return engine_of(shard.manifest.fingerprint) in SERVERS


class Preparer:
    def __init__(self, settings: WarmUp, state: State, capacities: Capacities) -> None:
        self._settings = settings
        self._state = state
        self._capacities = capacities
        self._size = settings.size

    async def recipe(self, pool: BuilderPool) -> str:
        """A digest of all that decides these stages' results. Raises if the function is not there."""
        settings = self._settings
        code = settings.function and await pool.digest_of(settings.function)
        chosen = [
            settings.autotune,
            settings.max_tokens,
            settings.cache_dir,
            settings.function,
            settings.size,
        ]
        return key_of([*chosen, code, software_key()])

    def is_done(self, shard: Shard, recipe: str) -> bool:
        """Whether an earlier run still stands. Engines that hold a shard may leave no room for another."""
        done = shard.manifest.preparation
        if _is_tuned_by_its_engine(shard):  # which only a build does
            return done.recipe == recipe
        tuning = done.tuning
        found = [entries_in(self._settings.folder.table(tuning.environment, name)) for name in tuning.tables]
        is_whole = all(found) and max(found, default=0) >= tuning.entries
        return done.recipe == recipe and tuning.verdict.reason not in Untuned.FAILURES and is_whole

    def check(self, devices: Iterable[str]) -> None:
        """Refuse, before a load, what is sure to fail after it."""
        if skip := self._skip(devices):
            self._settings.check_tuned(skip)

    async def run(self, pool: BuilderPool, recipe: str, auto: Sequence[Config] = ()) -> None:
        """Fills in each shard's `manifest.preparation`. Raises if engines must not have the shards."""
        state, settings = self._state, self._settings
        state.note_condition(LOADED)
        prepare, placement = partial(self._prepare, pool, recipe), state.placement
        if auto and not placement:
            placement = await Placer(settings, state, self._capacities, pool, auto).run(prepare)
        else:
            await prepare(self._size)
        shards = pool.shards
        others = [
            state.current(name) for name in state.configs if all(at.key.component != name for at in shards)
        ]
        if all(others):
            state.note_condition(autotuned([*shards, *chain(*others)]))
        state.enter(Stage.RELEASING)
        await in_time(cleanup.run(pool), settings.timeout, "the clean-up", cleanup.HELD)
        if placement:
            state.placement = placement
            for shard in shards:  # in all, so that a successor learns it from whichever comes back
                shard.manifest.preparation.placement.CopyFrom(placement)

    async def _prepare(self, pool: BuilderPool, recipe: str, size: int) -> None:
        shards, self._size = pool.shards, size
        for shard in shards:
            tuning = shard.manifest.preparation.tuning if _is_tuned_by_its_engine(shard) else None
            fresh = pb.Preparation(
                recipe=recipe, cache_dir=os.fsencode(self._settings.cache_dir), tuning=tuning
            )
            shard.manifest.preparation.CopyFrom(fresh)
        # Shards that share a GPU would spoil each other's timings.
        devices = {shard.manifest.device for shard in shards}
        await all_of(
            self._tune(pool, [at for at in shards if at.manifest.device == each]) for each in devices
        )
        if self._settings.function:
            self._state.enter(Stage.WARMING)
            for shard, report in await Warmer(self._settings, self._state, pool).call(Action.WARM, size):
                shard.manifest.preparation.tuning.CopyFrom(report.tuning)
        if tunable := [shard for shard in shards if not shard.manifest.runs_on]:
            self._settings.check_tuned(autotuned(tunable))

    async def _tune(self, pool: BuilderPool, shards: Sequence[Shard]) -> None:
        for shard in shards:
            tuning = shard.manifest.preparation.tuning
            if skip := _HOST_TIER if shard.manifest.runs_on else self._skip([shard.manifest.device]):
                tuning.verdict.CopyFrom(skip)
                continue
            if _is_tuned_by_its_engine(shard):
                continue
            self._state.enter(Stage.TUNING)
            order = pb.BuilderOrder(action=Action.TUNE, details=to_json(self._settings))
            try:
                report = await in_time(
                    pool.work(shard, order), self._settings.timeout, "tuning", Untuned.TIMED_OUT
                )
                tuning.CopyFrom(report.tuning)
            except WeightCacheError as error:
                reason = error.reason if error.reason == Untuned.TIMED_OUT else Untuned.FAILED
                tuning.verdict.CopyFrom(untuned(reason, str(error)))
                self._settings.check_tuned(autotuned([shard]))
                log.info("Going on with %s untuned: %s", shard_name(shard.manifest.key), error)
                await pool.dismiss(pool.workers_of(shard))  # it may hang, or have a broken context

    def _skip(self, devices: Iterable[str]) -> pb.Condition | None:
        if self._settings.autotune == Autotune.OFF:
            return untuned(Untuned.OFF, "autotuning is off")
        if not gpu_ids(devices):
            return untuned(Untuned.NO_GPU, "the weights are in host memory, and FlashInfer needs a GPU")
        if not find_spec("flashinfer"):
            return untuned(Untuned.NO_FLASHINFER, "the package flashinfer-python is not installed")
        return None
