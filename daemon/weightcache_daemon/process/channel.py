"""The runner's side of the calls in `weightcache.client.turn`."""

import json
import select
import socket
import time
from contextlib import suppress
from typing import Any

from weightcache.client.turn import MAX_MESSAGE, open_listener
from weightcache.errors import SettingsError


class Listeners:
    """Kept from one engine to the next. Each opens when first asked for, so no probe passes early."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}

    def get(self, host: str, port: int) -> socket.socket:
        name = f"{host} {port}"
        return self.find(name) or self.keep(name, open_listener(host, port))

    def find(self, name: str) -> socket.socket | None:
        held = self._sockets.get(name)
        if held and not held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._sockets.pop(name).close()  # an engine has shut it down, or never listened
        return self._sockets.get(name)

    def keep(self, name: str, listener: socket.socket) -> socket.socket:
        return self._sockets.setdefault(name, listener)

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
        self._is_open = True
        self._witness: socket.socket | None = None  # the engine holds its other end until it dies
        self.has_awaited_turn = self.has_given_up = False
        self.started: float | None = None

    def descriptors(self) -> list[int]:
        """Those to wait for."""
        return [each.fileno() for each in (self._is_open and self._connection, self._witness) if each]

    def lost_witness(self) -> bool:
        """True once, if the engine has allowed an early successor and may have died."""
        if not (self._witness and select.select([self._witness], [], [], 0)[0]):
            return False
        self._drop_witness()
        return True

    def answer(self) -> None:
        while self._is_open:
            try:
                request, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE, 2)
            except BlockingIOError:
                return
            if not descriptors:
                self._is_open = False
                return
            with socket.socket(fileno=descriptors[0]) as asker, suppress(ConnectionError):
                answer, given = self._answer(json.loads(request), asker, descriptors[1:])
                socket.send_fds(asker, [json.dumps(answer).encode()], given)

    def close(self) -> None:
        self._is_open = False
        self._connection.close()
        self._drop_witness()

    def _drop_witness(self) -> None:
        if self._witness:
            self._witness.close()
        self._witness = None

    def _answer(
        self, request: dict[str, Any], asker: socket.socket, given: list[int]
    ) -> tuple[dict[str, str], list[int]]:
        if "keep" in request:
            for descriptor in given:
                self._listeners.keep(request["keep"], socket.socket(fileno=descriptor))
                return {}, []
            return {}, [held.fileno()] if (held := self._listeners.find(request["keep"])) else []
        self.has_given_up |= "give_up" in request
        if "early" in request and not self._witness:
            self._witness = asker.dup()
        if "listen" not in request:
            self.started = self.started or time.monotonic()
            self.has_awaited_turn |= not (self.has_given_up or "started" in request)
            return {}, []
        try:
            return {}, [self._listeners.get(*request["listen"]).fileno()]
        except SettingsError as error:
            return {"error": str(error)}, []
