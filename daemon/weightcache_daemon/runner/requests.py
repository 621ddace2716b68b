"""The runner's side of `weightcache.await_turn` and `weightcache.listen`."""

import json
import socket
from contextlib import suppress
from typing import Any

from weightcache.errors import SettingsError
from weightcache.runner import MAX_MESSAGE, open_listener


class Listeners:
    """Kept from one engine to the next. Each opens when first asked for, so no probe passes early."""

    def __init__(self) -> None:
        self._sockets: dict[tuple[str, int], socket.socket] = {}

    def get(self, host: str, port: int) -> socket.socket:
        held = self._sockets.get((host, port))
        if held and held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return held
        if held:  # an engine has shut it down
            self._sockets.pop((host, port)).close()
        self._sockets[host, port] = open_listener(host, port)
        return self._sockets[host, port]

    def reset(self) -> None:
        """Between engines. They share each socket's mode, and the last may have changed it."""
        for held in self._sockets.values():
            held.setblocking(True)

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()


class Channel:
    """One engine's requests. A standby's stay unread, which is what makes it wait."""

    def __init__(self, connection: socket.socket, listeners: Listeners) -> None:
        self._connection = connection
        self._connection.setblocking(False)
        self._listeners = listeners
        self.is_open = True
        self.has_awaited_turn = False

    def fileno(self) -> int:
        return self._connection.fileno()

    def answer(self) -> None:
        while self.is_open:
            try:
                request, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE, 1)
            except BlockingIOError:
                return
            if not descriptors:
                self.close()
                return
            with socket.socket(fileno=descriptors[0]) as asker, suppress(ConnectionError):
                answer, given = self._answer(json.loads(request))
                socket.send_fds(asker, [json.dumps(answer).encode()], given)

    def close(self) -> None:
        self.is_open = False
        self._connection.close()

    def _answer(self, request: dict[str, Any]) -> tuple[dict[str, str], list[int]]:
        if "listen" not in request:
            self.has_awaited_turn = True
            return {}, []
        try:
            return {}, [self._listeners.get(*request["listen"]).fileno()]
        except SettingsError as error:
            return {"error": str(error)}, []
