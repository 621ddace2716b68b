"""Asks a process on this machine for its health."""

import socket
import ssl
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_SECONDS = 30.0  # SGLang generates a token for its answer


def http_status(host: str, port: int, *, tls: bool = False) -> int | None:
    """None if there is no answer."""
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # its certificate is for another name
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection: HTTPConnection = HTTPSConnection(host, port, timeout=_SECONDS, context=context)
    else:
        connection = HTTPConnection(host, port, timeout=_SECONDS)
    return _ask(connection)


def unix_http_status(path: str) -> int | None:
    connection = HTTPConnection("localhost")
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_SECONDS)
        connection.sock.connect(path)
        return _ask(connection)
    return None


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _SECONDS):
        return True
    return False


def _ask(connection: HTTPConnection) -> int | None:
    try:
        with closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status
    except (OSError, HTTPException):
        return None
