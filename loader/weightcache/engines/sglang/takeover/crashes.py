"""Ends a server as soon as one of its children dies, and tells its clients why."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from weightcache.engines.sglang.hooks import hook

_REASON = {
    "type": "abort",
    "status_code": HTTPStatus.SERVICE_UNAVAILABLE,
    "message": "SGLang has crashed and is restarting; send the request again",
}
_POLL_SECONDS = 0.02
# A client that does not read must not hold the next server up.
_FLUSHES, _FLUSH_SECONDS = 20, 0.005


def notice_at_once(watchdog: Any, grandchildren: Sequence[int]) -> None:
    """SGLang's watchdog looks once a second, and never at the schedulers of its data-parallel controller."""
    pids = [*(each.pid for each in watchdog._processes), *grandchildren]

    def watch() -> None:
        while all(map(_is_alive, pids)):
            time.sleep(_POLL_SECONDS)
        if not watchdog._stop_event.is_set():
            os.kill(os.getpid(), signal.SIGQUIT)

    threading.Thread(target=watch, name="weightcache-children", daemon=True).start()


def answer_before_exit(server: Any, manager: Any) -> None:
    """`server` is uvicorn's. SGLang's own handler would cut its connections with no word."""
    manager.auto_create_handle_loop()  # which would later replace ours
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGQUIT, lambda: manager.asyncio_tasks.add(asyncio.create_task(_leave(server, manager)))
    )


def _is_alive(pid: int) -> bool:
    """A process loses its command line first, and its pipes only once its GPU memory has been freed."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError as error:  # a busy server can run out of descriptors
        return not isinstance(error, FileNotFoundError | ProcessLookupError)


async def _leave(server: Any, manager: Any) -> NoReturn:
    try:
        for listener in server.servers:
            listener.close()
        manager.dump_requests_before_crash()
        for child in multiprocessing.active_children():
            child.kill()
        for _ in range(_FLUSHES):
            for name in list(manager.rid_to_state):
                hook("abort")(manager, hook("abort_request")(rid=name, finished_reason=_REASON))
            await asyncio.sleep(_FLUSH_SECONDS)
            for connection in list(server.server_state.connections):
                connection.shutdown()  # once it has sent its answer
            if not server.server_state.connections:
                break
    finally:
        os._exit(1)
