import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from tests.support.processes import eventually


@pytest.fixture
def stalled_keeper(serve, tmp_path):
    """Its builder waits to read config.json, a FIFO, until `resume()` is called."""
    save_file({"weight": torch.arange(4)}, tmp_path / "model.safetensors")
    os.mkfifo(tmp_path / "config.json")
    keeper = serve(tmp_path)

    def resume():
        before = (tmp_path / "config.json").stat()
        with (tmp_path / "config.json").open("wb", buffering=0) as config:
            config.write(b"{}")
            os.utime(config.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))

    keeper.resume = resume
    eventually(lambda: keeper.status().stage and keeper.children())
    return keeper


@pytest.fixture
def empty_hub():
    """A stand-in for a hub that has no models."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
