"""Starts one server of `weightcache run`: the active one, a spare or a standby.

A spare waits once each of its processes has imported SGLang. A standby waits once it has warmed up.
"""

from __future__ import annotations

import asyncio
import logging
import multiprocessing
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import uvicorn

from weightcache.client import turn
from weightcache.engines.sglang import hooks
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.takeover import children, crashes, kv
from weightcache.engines.sglang.takeover.lineage import Lineage

log = logging.getLogger("sglang.weightcache")

_IDLE_SECONDS = 30


def install(lineage: Lineage) -> None:
    hooks.check_for_restarts()
    is_standby = turn.STANDBY_VARIABLE in os.environ and lineage.has_room
    hook("http_server").launch_server = partial(_as_standby if is_standby else _as_next, lineage)


def _as_next(lineage: Lineage, arguments: Any) -> None:
    """The active server takes the same steps as a spare, and never has to wait."""
    gate, opener = multiprocessing.Pipe(duplex=False)
    listeners: list[socket.socket | None] = []

    def take_turn() -> None:
        if not listeners:
            listeners.append(_kept_socket(arguments))
            lineage.forget_room()
            opener.send_bytes(b"")

    def tokenize_after_turn(*given: Any) -> Any:
        take_turn()
        return hook("init_tokenizer_manager")(*given)

    has_workers, is_rust = arguments.tokenizer_worker_num > 1, hook("environment").SGLANG_RUST_SERVER.get()
    # These bind fixed ports as they launch, or make no tokenizer manager here.
    is_spread = arguments.attn_dp_size > 1 or arguments.nnodes > 1
    if turn.STANDBY_VARIABLE not in os.environ or is_spread or has_workers or is_rust:
        take_turn()
    scheduler = hook("run_scheduler_process")
    if lineage.wants_standby and not is_rust:
        scheduler = partial(children.with_room, lineage, scheduler)
    _launch(
        arguments,
        lambda: listeners[0],
        init_tokenizer_manager_func=tokenize_after_turn,
        run_scheduler_process_func=partial(children.after_turn, gate, scheduler),
        run_detokenizer_process_func=partial(children.after_turn, gate, hook("run_detokenizer_process")),
        launch_callback=turn.await_turn,  # after which `run` forks the next
    )


def _as_standby(lineage: Lineage, arguments: Any) -> None:
    """SGLang warms up by calling itself, so a standby has a port of its own until then."""
    gate, opener = multiprocessing.Pipe(duplex=False)
    private, is_warm = turn.open_listener(str(urlsplit(arguments.url()).hostname), 0), threading.Event()
    redirect = mock.patch.object(type(arguments), "url", return_value=arguments.url(private.getsockname()[1]))

    async def stand_by(server: Any, manager: Any) -> None:
        await asyncio.to_thread(is_warm.wait)
        server.servers[0].close()
        redirect.stop()
        await _await_turn(server, manager, arguments, opener)

    redirect.start()
    scheduler = partial(children.as_standby, gate, lineage, hook("run_scheduler_process"))
    _launch(
        arguments,
        lambda: private,
        stand_by,
        run_scheduler_process_func=scheduler,
        launch_callback=is_warm.set,
    )


async def _await_turn(server: Any, manager: Any, arguments: Any, opener: Connection) -> None:
    await manager.flush_cache(_IDLE_SECONDS)  # which waits for the warm-up's last step
    await manager.release_memory_occupation(hook("release_request")(tags=[kv.TAG]))
    # The schedulers sleep in this call, where they would otherwise spin.
    resuming = asyncio.create_task(manager.resume_memory_occupation(hook("resume_request")(tags=[kv.TAG])))
    log.info("A standby is ready")
    with mock.patch.object(server.lifespan, "startup"):  # it has run
        listener = await asyncio.to_thread(_kept_socket, arguments)
        opener.send_bytes(b"")
        await resuming
        await server.startup([listener] if listener else None)
    turn.await_turn()


def _launch(
    arguments: Any,
    listener: Callable[[], socket.socket | None],
    before_serving: Callable[[Any, Any], Awaitable[None]] | None = None,
    **steps: Any,
) -> None:
    def serve(
        _: Any, manager: Any, templates: Any, ports: Any, infos: Any, watchdog: Any, **more: Any
    ) -> None:
        crashes.notice_at_once(watchdog, infos[0].get(hook("scheduler_pids"), ()))
        main_loop = uvicorn.Server.main_loop

        async def prepare_and_loop(server: Any) -> None:
            crashes.answer_before_exit(server, manager)
            if before_serving:
                await before_serving(server, manager)
            await main_loop(server)

        mock.patch.object(uvicorn.Server, "main_loop", prepare_and_loop).start()
        if arguments.tokenizer_worker_num > 1:  # they warm up by themselves, and call nothing back
            turn.await_turn()
        more["reserved_socket"] = listener()
        hook("setup_and_run_http_server")(arguments, manager, templates, ports, infos, watchdog, **more)

    hook("http_server")._reserve_http_socket = lambda _: None
    hook("http_server")._setup_and_run_http_server = serve
    hook("launch_server")(arguments, **steps)


def _kept_socket(arguments: Any) -> socket.socket | None:
    """It comes only at this server's turn."""
    binds_again = arguments.enable_http2 or arguments.enable_http_worker_reuseport
    return turn.kept(
        repr((arguments.host, arguments.port)),
        lambda: None if binds_again else hook("reserve_http_socket")(arguments),
    )
