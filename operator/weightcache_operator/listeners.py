"""The operator's ports. Each serves IPv4 and IPv6, or whichever of them the machine has."""

import socket
import ssl

import prometheus_client
from aiohttp import web

from weightcache_operator import metrics

_MAX_REQUEST_BYTES = 8 << 20


async def listen(route: web.RouteDef, port: int, context: ssl.SSLContext | None = None) -> web.AppRunner:
    """It serves until the caller cleans it up."""
    application = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    application.add_routes([route])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=5)
    await runner.setup()
    await web.TCPSite(runner, port=port, ssl_context=context).start()  # with no host, on every family
    return runner


def serve_metrics() -> None:
    prometheus_client.start_http_server(metrics.PORT, "::" if socket.has_dualstack_ipv6() else "0.0.0.0")
