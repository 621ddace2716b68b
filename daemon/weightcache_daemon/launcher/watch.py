"""Stays beside a running engine: says when it has started, and stops it when its keeper must have that."""

import logging
import os
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable

from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.options import ON, Options
from weightcache.terms import LOSS_EXIT_STATUS
from weightcache_daemon.errors import cannot_listen
from weightcache_daemon.probing import accepts, http_status, unix_http_status

log = logging.getLogger(__name__)

_GRACE_SECONDS = 60.0
_POLL_SECONDS = 0.2
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Watch:
    def __init__(self, options: Options, started_port: int | None) -> None:
        self._options = options
        self._announcer = _bound(started_port) if started_port else None
        self._started = threading.Event()
        self._stopped_by_us = False
        self._on_started: Callable[[], None] = lambda: None
        self._threads = [threading.Thread(target=self._announce, daemon=True)]

    def follow(
        self, news: Iterable[pb.LeaseFrame], on_started: Callable[[], None], may_fall_back: bool
    ) -> None:
        """For an engine that depends on a daemon of its own."""
        self._on_started = on_started
        self._threads.append(threading.Thread(target=self._follow, args=[news, may_fall_back], daemon=True))

    def start(self) -> None:
        """Call it once the engine has been forked."""
        for thread in self._threads:
            thread.start()

    def status(self, engines: int) -> int:
        return LOSS_EXIT_STATUS if self._stopped_by_us else engines

    def _follow(self, news: Iterable[pb.LeaseFrame], may_fall_back: bool) -> None:
        for frame in news:
            if frame.make_room:
                why = "the next daemon needs its memory"
            elif frame.superseded and not (may_fall_back or self._started.is_set()):
                why = "its daemon went while it started"  # SGLang would read the disk, and say little
            else:
                continue
            log.info("weightcache: stopping the engine, as %s", why)
            self._stopped_by_us = True
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_GRACE_SECONDS)
            os._exit(LOSS_EXIT_STATUS)  # its guard kills it

    def _announce(self) -> None:
        while not self._is_healthy():
            time.sleep(_POLL_SECONDS)
        self._started.set()
        self._on_started()
        if self._announcer:
            self._announcer.listen()
            while True:
                self._announcer.accept()[0].close()

    def _is_healthy(self) -> bool:
        """Both engines tune and warm up before `/health` passes. A headless one takes no traffic."""
        get = self._options.get
        if get("--headless") == ON:
            return True
        if path := get("--uds"):
            return unix_http_status(path) == 200
        host, port = get("--host") or "0.0.0.0", get("--port") or str(self._options.dialect.port)
        if not port.isdecimal():
            return False
        address = _ANY_HOST.get(host, host), int(port)
        if ON in (get("--grpc"), get("--grpc-mode")) or get("--ssl-cert-reqs") == str(
            ssl.CERT_REQUIRED.value
        ):
            return accepts(*address)  # all that can be seen of it from here
        return http_status(*address, tls=bool(get("--ssl-certfile"))) == 200


def _bound(port: int) -> socket.socket:
    """On every address, and not yet listening."""
    is_dual = socket.has_dualstack_ipv6()
    listener = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if is_dual:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        listener.bind(("", port))
    except (OSError, OverflowError):
        raise cannot_listen(f"port {port}") from None
    return listener
