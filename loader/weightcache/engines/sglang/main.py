"""SGLang's server on a socket of ours: a builder's, or the one that `weightcache run` keeps."""

import os
import runpy
import socket
import sys
from functools import partial
from typing import Any

from weightcache.client import turn
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.server import SOCKET_VARIABLE


def _builders_socket(arguments: Any) -> socket.socket:
    (own := socket.socket(socket.AF_UNIX)).bind(os.environ[SOCKET_VARIABLE])
    return own


def _kept_socket(usual: Any, arguments: Any) -> socket.socket | None:
    if arguments.enable_http2 or arguments.enable_http_worker_reuseport:  # those bind the port again
        return None
    return turn.kept(repr((arguments.host, arguments.port)), partial(usual, arguments))


def _main() -> None:
    hook("load_plugins")()  # before the imports that they may patch
    server, usual = hook("http_server"), hook("reserve_http_socket")
    if SOCKET_VARIABLE in os.environ:
        hook("freeze_after_warm_up")
        server._freeze_gc_after_server_warmup = lambda _: None  # it would call a port that is not ours
        server._reserve_http_socket = _builders_socket
    else:
        server._reserve_http_socket = partial(_kept_socket, usual)
    runpy.run_module("sglang.cli.main" if sys.argv[1] == "serve" else "sglang.launch_server", {}, "__main__")


if __name__ == "__main__":
    _main()
