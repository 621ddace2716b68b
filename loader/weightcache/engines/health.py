"""Asks a server on this machine for its health, where its arguments say that it listens."""

import socket
import ssl
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from weightcache.engines.options import ON, Options

_SECONDS = 30.0  # SGLang generates a token for its answer
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class UnixConnection(HTTPConnection):
    def __init__(self, path: str, timeout: float | None = _SECONDS) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


def has_started(options: Options) -> bool:
    """Both engines tune and warm up before `/health` passes. A headless one takes no traffic."""
    get = options.get
    if get("--headless") == ON:
        return True
    if path := get("--uds"):
        return is_healthy(UnixConnection(path))
    host, port = get("--host") or "0.0.0.0", get("--port") or str(options.dialect.port)
    if not port.isdecimal():
        return False
    address = _ANY_HOST.get(host, host), int(port)
    needs_certificate = get("--ssl-cert-reqs") == str(ssl.CERT_REQUIRED.value)
    if needs_certificate or ON in (get("--grpc"), get("--grpc-mode")):
        return accepts(*address)  # all that can be seen of it from here
    if not get("--ssl-certfile"):
        return is_healthy(HTTPConnection(*address, timeout=_SECONDS))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # its certificate is for another name
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return is_healthy(HTTPSConnection(*address, timeout=_SECONDS, context=context))


def is_healthy(connection: HTTPConnection) -> bool:
    """Closes the connection."""
    with suppress(OSError, HTTPException), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _SECONDS):
        return True
    return False
