"""`/health` and `/metrics` over HTTP."""

import asyncio
import json
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from weightcache.client.turn import open_listener
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.status import stage_seconds
from weightcache_daemon.errors import cannot_listen
from weightcache_daemon.keeper.report import status_of
from weightcache_daemon.keeper.state import State

try:
    from weightcache_daemon.keeper.servers import metrics
except ImportError as error:
    raise SettingsError("--http-address needs the package prometheus-client; install it") from error

_SECONDS = 10.0


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, status: Callable[[], pb.Status]) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.status = listener, status

    def handle_error(self, *_: Any) -> None:
        """A client that goes away is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _SECONDS

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/health":
                status = self.server.status()
                code = HTTPStatus.OK if status.ready else HTTPStatus.SERVICE_UNAVAILABLE
                self._answer(code, "application/json", json.dumps(_health(status)).encode())
            case "/metrics":
                kind = "text/plain; version=0.0.4; charset=utf-8"
                self._answer(HTTPStatus.OK, kind, metrics.render(self.server.status()))
            case _:
                self._answer(HTTPStatus.NOT_FOUND, "text/plain", b"try /health or /metrics\n")

    do_HEAD = do_GET  # noqa: N815

    def _answer(self, code: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Probes and scrapes would fill the log."""


def _health(status: pb.Status) -> dict[str, Any]:
    """Anyone may ask, so this has only what the metrics have. Messages can name models, paths and hosts."""
    return {
        "ready": status.ready,
        "stage": status.stage,
        "stage_seconds": stage_seconds(status),
        "conditions": [
            {"type": at.type, "status": at.status, "reason": at.reason} for at in status.conditions
        ],
    }


@asynccontextmanager
async def serving(state: State, address: str) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()

    async def status() -> pb.Status:
        return status_of(state)

    with _Server(
        _listen(address), lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(_SECONDS)
    ) as server:
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        try:
            yield
        finally:
            await asyncio.to_thread(server.shutdown)


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        return open_listener(host.strip("[]"), int(port))
    except SettingsError:
        raise cannot_listen(address) from None
