"""The first core sizes and makes the KV memory. An heir starts with none, and uses it from its turn on."""

from __future__ import annotations

import functools
import logging
import os
import time
from typing import Any
from unittest import mock

import numpy as np

from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import LENDING_VARIABLE, MAX_SHARE
from weightcache.engines.vllm.takeover.kv import journal, ranks, room, sizes, vault
from weightcache.engines.vllm.takeover.kv.loan import Loan, Parts, Standing

log = logging.getLogger("vllm.weightcache")

FIT = "weightcache_fit"
_PLAN, _PARTS = "plan", "parts"


@functools.cache
def install() -> None:
    initialize = hook("initialize_kv_caches")

    def initialize_with_estate(core: Any, config: Any) -> Any:
        is_wanted = vault.VARIABLE in os.environ or LENDING_VARIABLE in os.environ
        if not (is_wanted and config.cache_config.enable_extensible_kv_cache):
            return initialize(core, config)
        estate = core.weightcache_estate = Estate(core, config)
        with mock.patch.multiple(
            core.model_executor,
            determine_available_memory=estate.measure,
            compile_or_warm_up_model=estate.warm_up,
            extend_kv_cache=estate.extend,
        ):
            return initialize(core, config)

    hook("EngineCore")._initialize_kv_caches = initialize_with_estate
    setattr(hook("EngineCore"), FIT, _fit)


def _fit(core: Any, is_crowded: bool) -> Standing:
    loan = getattr(getattr(core, "weightcache_estate", None), "loan", None)
    return loan.fit(is_crowded) if loan else Standing(False, False, 0, 0)


def stay_clear(device: Any) -> None:
    """An heir needs no more than its first core did, and the neighbour may hold its headroom by now."""
    neighbour = sizes.beside()
    if neighbour and not (vault.VARIABLE in os.environ and vault.get(_PARTS)[0]):
        sizes.stay_clear(device, neighbour.headroom)


def is_heir(core: Any) -> bool:
    estate = getattr(core, "weightcache_estate", None)
    return bool(estate and estate.inherited)


def begin(core: Any) -> bool:
    """Says whether a standby can fit. vLLM may have given its KV cache a fixed size of its own accord."""
    estate = getattr(core, "weightcache_estate", None)
    is_shared = estate and estate.begin(core.scheduler)
    return bool(is_shared or (core.vllm_config.cache_config.gpu_memory_utilization or 1) <= MAX_SHARE)


class Estate:
    """Three of its methods stand in for the executor's while the core starts."""

    def __init__(self, core: Any, config: Any) -> None:
        executor = core.model_executor
        self._core, self._config, self._in_ranks = core, config, executor.collective_rpc
        self._measure, self._warm_up = executor.determine_available_memory, executor.compile_or_warm_up_model
        self._extend = executor.extend_kv_cache
        # vLLM lays out each rank's addresses by the memory that it first found.
        self._available_bytes: list[int] = []
        self._fits: list[sizes.Fit] = []
        self._is_shared = self._can_change = False
        self._journal: journal.Journal | None = None
        self.inherited: Parts | None = None
        self.loan: Loan | None = None
        if vault.VARIABLE in os.environ:
            self._available_bytes, files = vault.get(_PLAN)
            for file in files:
                with file:
                    self._journal, (self.inherited, _) = journal.Journal(file), vault.get(_PARTS)

    def measure(self) -> list[int]:
        if self.inherited:
            self._in_ranks(ranks.profile_as_heir)
            return list(self._available_bytes)
        is_alone = sizes.beside() is None
        self._available_bytes = (
            self._measure() if is_alone else self._in_ranks(room.profile_while_others_leave)
        )
        if room.VARIABLE in os.environ:
            self._in_ranks(room.note_profile)
        return list(self._available_bytes)

    def warm_up(self) -> list[Any]:
        # vLLM has turned this off by now if the driver or the model cannot do it.
        if self._config.cache_config.enable_extensible_kv_cache:
            self._is_shared = vault.VARIABLE in os.environ and all(self._in_ranks(ranks.can_share))
            self._can_change = LENDING_VARIABLE in os.environ and all(self._in_ranks(sizes.can_change))
        if self.inherited and not self._is_shared:
            raise RuntimeError("this core cannot use the KV memory of the last")
        if sizes.beside() is not None and not self._can_change:
            raise RuntimeError("this KV cache could not grow once the other engine on the GPU has gone")
        if self._is_shared:
            self._in_ranks(ranks.prepare)
        if self.inherited:
            self._in_ranks(room.warm_up_in_less, args=(None,))
        elif neighbour := sizes.beside():
            self._in_ranks(room.warm_up_in_less, args=(neighbour.headroom,))
        results: list[Any] = self._warm_up()
        if self.inherited:
            blocks = self.inherited.top
        elif self._is_shared or self._can_change:
            with_standby = self._is_shared and room.VARIABLE in os.environ
            usual = min(each.num_kv_blocks for each in results)
            self._fits = self._in_ranks(sizes.measure, args=(usual, with_standby))
            blocks = min(each.alone for each in self._fits)
        else:
            return results
        return [each._replace(num_kv_blocks=blocks) for each in results]

    def extend(self, blocks: int) -> None:
        concurrency = self._config.cache_config.kv_cache_max_concurrency
        parts = self.inherited or Parts(blocks, (blocks,))
        if self._can_change and not self.inherited:
            parts = Parts.choose(self._fits, blocks, concurrency)
        if blocks != parts.top:
            raise RuntimeError("this core's KV cache has other blocks than the last one's")
        if self.inherited:
            self._in_ranks(ranks.inherit, args=(blocks, parts.ends))
        elif self._is_shared:
            self._in_ranks(ranks.create, args=(blocks, parts.ends))
            self._record(parts)
            with journal.new_file(blocks) as file:
                self._journal = journal.Journal(file)
                vault.put(_PLAN, self._available_bytes, [file])
        elif parts.ends != (blocks,):
            self._in_ranks(sizes.create, args=(blocks, parts.ends))
        else:
            self._extend(blocks)
        if self._can_change:
            self.loan = Loan(self._core, parts, self._record)
        if room.VARIABLE in os.environ:
            self._in_ranks(ranks.prepare_to_die)

    def _record(self, parts: Parts) -> None:
        if self._is_shared:
            vault.put(_PARTS, parts, [])

    def begin(self, scheduler: Any) -> bool:
        """Before the first request. False if the KV memory is this core's alone."""
        if not self._journal:
            return False
        if self.inherited:
            began, tags, pool = time.monotonic(), self._journal.tags(), scheduler.kv_cache_manager.block_pool
            self._in_ranks(ranks.adopt, args=(tags,))
            self._journal.restore(pool)  # while the GPUs check the blocks
            is_whole = np.logical_and.reduce(self._in_ranks(ranks.keep_whole))
            self._journal.forget(pool, ~np.pad(is_whole, (0, len(tags) - len(is_whole))))
            counts = is_whole.sum(), np.count_nonzero(tags), time.monotonic() - began
            log.info("Took over the KV memory, with %d of its %d cached blocks whole, in %.3f s", *counts)
        self._journal.follow(scheduler)
        return True
