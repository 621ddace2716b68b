"""Says when an engine has started, by listening on a port."""

import socket
import threading
import time

from weightcache.engines.health import has_started
from weightcache.engines.options import Options
from weightcache_daemon.errors import cannot_listen

_POLL_SECONDS = 0.2


class StartedPort:
    def __init__(self, options: Options, port: int | None) -> None:
        self._options = options
        self._announcer = _bound(port) if port else None

    def start(self) -> None:
        """Call it once the engine has been forked."""
        if self._announcer:
            threading.Thread(target=self._announce, args=[self._announcer], daemon=True).start()

    def _announce(self, announcer: socket.socket) -> None:
        while not has_started(self._options):
            time.sleep(_POLL_SECONDS)
        announcer.listen()
        while True:
            announcer.accept()[0].close()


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
