"""Lets two servers that would each fill a GPU share it, as they must in a rollout.

The later one waits until the earlier has lent it KV memory. Whichever stays then takes it all.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

from weightcache.client import turn
from weightcache.client.tenancy import Tenancy
from weightcache.engines.dialect import INTERCEPT_VARIABLE
from weightcache.engines.vllm import hooks
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import LENDING_VARIABLE, MAX_SHARE
from weightcache.engines.vllm.takeover.kv import estate, sizes
from weightcache.engines.vllm.takeover.kv.loan import NO_ROOM, Standing
from weightcache.engines.vllm.takeover.obstacles import obstacle
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir

log = logging.getLogger("vllm.weightcache")

_STEP_SECONDS = 0.1
# An engine's memory is freed a moment after it has hung up, and one that cannot borrow only looks in.
_SETTLING_SECONDS = 1.0
_RETRY_SECONDS = 10.0
# A program can work out its settings more than once.
_arrivals: list[Tenancy] = []


def arrive(config: Any) -> None:
    """Before anything has touched the GPU."""
    if (config.cache_config.gpu_memory_utilization or 1) <= MAX_SHARE or _arrivals:
        return
    _arrivals.append(tenancy := Tenancy(SocketDir.locate(None)))
    if reason := _why_not(config):
        is_taken = any(each.can_lend for each in tenancy.others)
        tenancy.leave()
        if is_taken:
            _refuse(f"another engine fills this GPU, and with {reason} vLLM cannot start beside it; stop it")
        return
    _await_room(tenancy)
    _note_neighbours(tenancy.earlier)
    os.environ[LENDING_VARIABLE] = "1"
    estate.install()
    create = hook("create_engine")

    def create_and_fit(engine: Any, *arguments: Any, **options: Any) -> None:
        create(engine, *arguments, **options)
        engine.weightcache_fitting = asyncio.create_task(_keep_fitting(tenancy, engine))

    hook("AsyncLLM").__init__ = create_and_fit


def _why_not(config: Any) -> str | None:
    if not config.cache_config.enable_extensible_kv_cache:
        return "a KV cache of fixed size"
    if INTERCEPT_VARIABLE in os.environ or not asyncio._get_running_loop():
        return "a program that embeds it"
    return obstacle(config) if hooks.allow_rollouts() else "this release"


def _await_room(tenancy: Tenancy) -> None:
    seconds, began = hook("environment").VLLM_ENGINE_READY_TIMEOUT_S, time.monotonic()
    if tenancy.earlier:
        log.info("Waiting for the engine on this GPU to make room")
    while not tenancy.has_room:
        if time.monotonic() - began > seconds:
            _refuse(f"the engines on this GPU have made no room in {seconds} s; stop one of them")
        time.sleep(_STEP_SECONDS)


def _refuse(problem: str) -> NoReturn:
    turn.give_up()
    raise SettingsError(problem, reason=NO_ROOM)


def _note_neighbours(others: list[pb.Tenant]) -> None:
    claim = sizes.Claim(sum(each.headroom_bytes for each in others), sum(each.held_bytes for each in others))
    sizes.note_beside(claim if others else None)


async def _keep_fitting(tenancy: Tenancy, engine: Any) -> None:
    client, changed, loop = engine.engine_core, asyncio.Event(), asyncio.get_running_loop()
    # A relay has a standby to think of.
    fit = getattr(client, "fit", None) or functools.partial(client.call_utility_async, estate.FIT)

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(changed.set)

    tenancy.on_change = wake
    while not engine.errored:
        try:
            changed.clear()
            if not await _settle(tenancy, fit):
                tenancy.leave()
                return
            await changed.wait()
        except Exception as error:  # vLLM passes on a core's error as a plain Exception
            if not engine.errored:
                log.warning("The KV cache keeps its size for now: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _settle(tenancy: Tenancy, fit: Callable[[bool], Awaitable[Any]]) -> bool:
    """Until the KV cache is small in company, or large alone. False if it cannot be small."""
    await asyncio.sleep(_SETTLING_SECONDS)
    while True:
        others = tenancy.others
        standing = Standing(*await fit(bool(others)))
        given = others if standing.is_small else []
        _note_neighbours(given)
        tenancy.announce(standing.can_lend, standing.headroom_bytes, given, standing.held_bytes)
        if not standing.can_lend or standing.is_small == bool(others):
            return standing.can_lend
        await asyncio.sleep(_STEP_SECONDS if others else _SETTLING_SECONDS)
