"""Puts a relay into each API server that this process forks, where vLLM's settings allow one."""

from __future__ import annotations

import concurrent.futures
import copy
import logging
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from weightcache.client import turn
from weightcache.engines.arguments import FORMAT
from weightcache.engines.base import Supervision
from weightcache.engines.vllm import hooks
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import RESUMING_VARIABLE
from weightcache.engines.vllm.takeover import cores, inside
from weightcache.engines.vllm.takeover.kv import room, sizes
from weightcache.engines.vllm.takeover.kv.vault import Vault
from weightcache.engines.vllm.takeover.obstacles import obstacle
from weightcache.engines.vllm.takeover.relay import Relay
from weightcache.engines.vllm.takeover.succession import Succession
from weightcache.errors import SettingsError

log = logging.getLogger("vllm.weightcache")

_listeners: list[socket.socket] = []


def install(supervision: Supervision | None) -> None:
    hooks.check(for_restarts=True)
    _leave_when_a_core_dies()
    if not supervision:
        return
    os.environ[RESUMING_VARIABLE] = "1"
    inside.install()
    hook("EngineCoreClient").make_async_mp_client = staticmethod(
        partial(_client, supervision, hook("make_async_mp_client"))
    )
    hook("media_caches")._get_cache_type = partial(_media_cache, hook("media_cache_type"))
    for name in ("create_server_socket", "create_server_unix_socket"):
        setattr(hook("http_launcher"), name, partial(_kept_socket, hook(name)))


def _leave_when_a_core_dies() -> None:
    """For a server that cannot outlive it. That would notice up to 5 s later, and take more to shut down."""
    monitor = hook("monitor_engine_liveness")

    def monitor_and_leave(manager: Any) -> None:
        turn.note_started()
        monitor(manager)
        if manager.failed_proc_name:
            print(f"weightcache: {manager.failed_proc_name} has died", file=sys.stderr, flush=True)
            os._exit(1)

    hook("CoreEngineProcManager").monitor_engine_liveness = monitor_and_leave


def _media_cache(usual: Callable[[Any], str | None], config: Any) -> str | None:
    """By default a request names an image that its core has seen, which the next core has not."""
    kind = usual(config)
    return "processor_only" if kind and not obstacle(config) else kind


def _kept_socket(make: Callable[..., socket.socket], address: Any, **options: Any) -> socket.socket:
    _listeners.append(turn.kept(repr(address), partial(make, address, **options)))
    return _listeners[-1]


def _client(supervision: Supervision, usual: Callable[..., Any], **given: Any) -> Any:
    config, executor, collect_stats = given["vllm_config"], given["executor_class"], given["collect_stats"]
    if found := obstacle(config):
        if supervision.wants_standby and config.load_config.load_format == FORMAT:
            turn.give_up()
            raise SettingsError(f"vLLM has no standby with {found}; drop one of the two")
        log.warning("With %s, a crash restarts vLLM as a whole, and fails its open requests", found)
        client = usual(**given)
        turn.note_started()
        return client

    # This is where vLLM forks its own core, before the server has threads and connections.
    hook("get_mp_context")()  # which readies OpenMP for a fork
    for listener in _listeners:  # or a server that has closed its own would still seem to listen
        os.register_at_fork(after_in_child=listener.close)
    vault = Vault()
    if supervision.wants_standby:
        os.environ[room.VARIABLE] = "1"
    fork = supervision.open_nursery(partial(cores.launch, config, executor, collect_stats))
    vault.open()
    if renderer := given.get("renderer"):
        renderer.start_mm_warmup_in_background()

    def start(settings: Any, is_standby: bool) -> cores.Core:
        return cores.Core(
            fork(), is_standby, partial(hook("AsyncMPClient"), settings, executor, collect_stats)
        )

    first = start(config, False)
    concurrent.futures.wait([first.ready, first.gone], return_when=concurrent.futures.FIRST_COMPLETED)
    if not first.ready.done():
        if sizes.beside():  # each further try would take the lender's memory again
            turn.give_up()
        raise RuntimeError(f"vLLM's core has ended as it started: {first.dead.result()}; see above")
    turn.note_started()
    length = config.model_config.max_model_len
    return Relay(
        config, first, Succession(lambda role: start(_copy(config), role), supervision, length, vault)
    )


def _copy(config: Any) -> Any:
    """A client adds its core's blocks to the config, and shortens the context to what fits."""
    own = copy.copy(config)
    own.cache_config, own.model_config = copy.copy(config.cache_config), copy.copy(config.model_config)
    return own
