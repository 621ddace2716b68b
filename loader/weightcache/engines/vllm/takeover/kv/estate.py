"""The first core sizes and makes the KV memory. An heir starts with none, and uses it from its turn on."""

from __future__ import annotations

import logging
import os
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import MAX_SHARE
from weightcache.engines.vllm.takeover.kv import journal, ranks, room, vault

log = logging.getLogger("vllm.weightcache")

_PLAN = "plan"


class Plan(NamedTuple):
    # vLLM lays out each rank's addresses by the memory that it first found.
    available_bytes: list[int]
    blocks: int


def install() -> None:
    initialize = hook("initialize_kv_caches")

    def initialize_with_estate(core: Any, config: Any) -> Any:
        if not (vault.VARIABLE in os.environ and config.cache_config.enable_extensible_kv_cache):
            return initialize(core, config)
        estate = core.weightcache_estate = Estate(executor := core.model_executor, config)
        with mock.patch.multiple(
            executor,
            determine_available_memory=estate.measure,
            compile_or_warm_up_model=estate.warm_up,
            extend_kv_cache=estate.extend,
        ):
            return initialize(core, config)

    hook("EngineCore")._initialize_kv_caches = initialize_with_estate
    room.note_use_before_start()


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

    def __init__(self, executor: Any, config: Any) -> None:
        self._config, self._in_ranks = config, executor.collective_rpc
        self._measure, self._warm_up = executor.determine_available_memory, executor.compile_or_warm_up_model
        self._extend = executor.extend_kv_cache
        self._available_bytes: list[int] = []
        self._is_shared = False
        self._journal: journal.Journal | None = None
        self.inherited, files = vault.get(_PLAN)
        for file in files:
            with file:
                self._journal = journal.Journal(file)

    def measure(self) -> list[int]:
        if self.inherited:
            self._in_ranks(ranks.profile_as_heir)
            return list(self.inherited.available_bytes)
        self._available_bytes = self._measure()
        if room.VARIABLE in os.environ:
            self._in_ranks(room.note_profile)
        return list(self._available_bytes)

    def warm_up(self) -> list[Any]:
        # vLLM has turned this off by now if the driver or the model cannot do it.
        is_extensible = self._config.cache_config.enable_extensible_kv_cache
        self._is_shared = is_extensible and all(self._in_ranks(ranks.can_share))
        if self._is_shared:
            self._in_ranks(ranks.prepare, args=(bool(self.inherited),))
        elif self.inherited:
            raise RuntimeError("this core cannot use the KV memory of the last")
        results: list[Any] = self._warm_up()
        if self.inherited:
            blocks = self.inherited.blocks
        elif self._is_shared and room.VARIABLE in os.environ:
            blocks = min(self._in_ranks(ranks.blocks_beside_a_standby))
        else:
            return results
        return [each._replace(num_kv_blocks=blocks) for each in results]

    def extend(self, blocks: int) -> None:
        if self.inherited:
            if blocks != self.inherited.blocks:
                raise RuntimeError("this core's KV cache has other blocks than the last one's")
            self._in_ranks(ranks.inherit, args=(blocks,))
        elif self._is_shared:
            self._in_ranks(ranks.create, args=(blocks,))
            with journal.new_file(blocks) as file:
                self._journal = journal.Journal(file)
                vault.put(_PLAN, Plan(self._available_bytes, blocks), [file])
        else:
            self._extend(blocks)
        if room.VARIABLE in os.environ:
            self._in_ranks(ranks.prepare_to_die)

    def begin(self, scheduler: Any) -> bool:
        """Before the first request. False if the KV memory is this core's alone."""
        if not self._journal:
            return False
        if self.inherited:
            began, tags, pool = time.monotonic(), self._journal.tags(), scheduler.kv_cache_manager.block_pool
            self._in_ranks(ranks.adopt, args=(tags,))
            self._journal.restore(pool)  # while the GPUs check the blocks
            is_whole = np.logical_and.reduce(self._in_ranks(ranks.keep_whole))
            self._journal.forget(pool, ~is_whole)
            counts = is_whole.sum(), np.count_nonzero(tags), time.monotonic() - began
            log.info("Took over the KV memory, with %d of its %d cached blocks whole, in %.3f s", *counts)
        self._journal.follow(scheduler)
        return True
