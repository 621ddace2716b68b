import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from tests.support.pauses import Pause


@pytest.fixture
def stalled_keeper(serve, tmp_path):
    """Its builder waits, before it reads anything, until `resume()` is called."""
    save_file({"weight": torch.arange(4)}, tmp_path / "model.safetensors")
    pause = Pause(tmp_path / "pause", "builder/plan.py", "plan")
    keeper = serve(tmp_path, env=pause.env)
    keeper.resume = pause.resume
    pause.reached()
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
