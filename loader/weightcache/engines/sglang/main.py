"""SGLang's server on a socket of ours: a builder's, or the one that `weightcache run` keeps."""

import os
import runpy
import socket
import sys
import tempfile
from typing import Any

from weightcache.engines.sglang import stores
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.server import SOCKET_VARIABLE
from weightcache.engines.sglang.takeover import lineage


def _builders_socket(arguments: Any) -> socket.socket:
    (own := socket.socket(socket.AF_UNIX)).bind(os.environ[SOCKET_VARIABLE])
    return own


def _main() -> None:
    spans_nodes = any(word.startswith("--dist-init-addr=") for word in sys.argv)
    if (path := os.environ.get(SOCKET_VARIABLE)) and not spans_nodes:
        # Each start has a new folder, as a killed one leaves its files.
        os.environ[stores.FOLDER_VARIABLE] = tempfile.mkdtemp(dir=os.path.dirname(path))
    hook("load_plugins")()  # before the imports that they may patch
    server = hook("http_server")
    hook("reserve_http_socket")
    if SOCKET_VARIABLE in os.environ:
        hook("freeze_after_warm_up")
        server._freeze_gc_after_server_warmup = lambda _: None  # it would call a port that is not ours
        server._reserve_http_socket = _builders_socket
    elif lineage.current:
        from weightcache.engines.sglang.takeover import launching

        launching.install(lineage.current)
    runpy.run_module("sglang.cli.main" if sys.argv[1] == "serve" else "sglang.launch_server", {}, "__main__")


if __name__ == "__main__":
    _main()
