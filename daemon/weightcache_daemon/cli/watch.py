"""Says when an engine has started, by listening on a port."""

import socket
import ssl
import threading
import time

from weightcache.engines.options import ON, Options
from weightcache_daemon.errors import cannot_listen
from weightcache_daemon.process.probing import accepts, http_status, unix_http_status

_POLL_SECONDS = 0.2
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Watch:
    def __init__(self, options: Options, started_port: int | None) -> None:
        self._options = options
        self._announcer = _bound(started_port) if started_port else None

    def start(self) -> None:
        """Call it once the engine has been forked."""
        if self._announcer:
            threading.Thread(target=self._announce, args=[self._announcer], daemon=True).start()

    def _announce(self, announcer: socket.socket) -> None:
        while not self._is_healthy():
            time.sleep(_POLL_SECONDS)
        announcer.listen()
        while True:
            announcer.accept()[0].close()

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
