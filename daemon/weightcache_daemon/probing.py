"""Asks a process on this machine for its health."""

import ssl
from contextlib import closing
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
    try:
        with closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status
    except (OSError, HTTPException):
        return None
