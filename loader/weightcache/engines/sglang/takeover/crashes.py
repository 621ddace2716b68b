"""Ends a server as soon as one of its children dies, and tells its clients why."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import threading
from http import HTTPStatus
from multiprocessing.connection import wait
from typing import Any, NoReturn

from weightcache.engines.sglang.hooks import hook

_REASON = {
    "type": "abort",
    "status_code": HTTPStatus.SERVICE_UNAVAILABLE,
    "message": "SGLang has crashed and is restarting; send the request again",
}
# A client that does not read must not hold the next server up.
_FLUSHES, _FLUSH_SECONDS = 20, 0.005


def notice_at_once(watchdog: Any) -> None:
    """SGLang's watchdog looks once a second, and takes requests meanwhile."""

    def watch() -> None:
        wait([each.sentinel for each in watchdog._processes])
        if not watchdog._stop_event.is_set():
            os.kill(os.getpid(), signal.SIGQUIT)

    threading.Thread(target=watch, name="weightcache-children", daemon=True).start()


def answer_before_exit(server: Any, manager: Any) -> None:
    """`server` is uvicorn's. SGLang's own handler would cut its connections with no word."""
    hook("SignalHandler").running_phase_sigquit_handler = lambda *_: manager.asyncio_tasks.add(
        asyncio.create_task(_leave(server, manager))
    )
    manager.auto_create_handle_loop()


async def _leave(server: Any, manager: Any) -> NoReturn:
    try:
        for listener in server.servers:
            listener.close()
        manager.dump_requests_before_crash()
        for child in multiprocessing.active_children():
            child.kill()
        for _ in range(_FLUSHES):
            for name in list(manager.rid_to_state):
                hook("abort")(manager, hook("AbortReq")(rid=name, finished_reason=_REASON))
            await asyncio.sleep(_FLUSH_SECONDS)
            for connection in list(server.server_state.connections):
                connection.shutdown()  # once it has sent its answer
            if not server.server_state.connections:
                break
    finally:
        os._exit(1)
