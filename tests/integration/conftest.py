import os
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import save_constant
from tests.support.pauses import Pause
from tests.support.processes import Keeper
from tests.support.residency import Rig
from tests.support.runners import Logged, run_command, write_script


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Or each worker would build a keeper of its own."""
    for item in items:
        if "llama_keeper" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("one llama"))


@pytest.fixture(autouse=True)
def one_thread_for_torch(no_ambient_settings):
    """On a busy machine its threads spin for each other, and a tiny model then runs four times slower."""
    os.environ["OMP_NUM_THREADS"] = "1"
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def llama_keeper(small_llama, tmp_path_factory):
    """For tests that leave it as it is."""
    with Keeper(small_llama, tmp_path_factory.mktemp("s"), "--device=cpu", "--name=team/llama") as keeper:
        yield keeper.ready()


@pytest.fixture
def file(tmp_path):
    return save_constant(tmp_path / "model/model.safetensors", 1)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """The hub cache of this process and of those that it starts."""
    for name, value in dict(HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1").items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return tmp_path / "hub"


@pytest.fixture
def stalled_keeper(serve, tmp_path):
    """Its builder waits, before it reads anything, until `resume()` is called."""
    save_file({"weight": torch.arange(4)}, tmp_path / "model.safetensors")
    pause = Pause(tmp_path / "pause", "builder/resolve.py", "resolve")
    keeper = serve(tmp_path, env=pause.env)
    keeper.resume = pause.resume
    pause.reached()
    return keeper


@pytest.fixture
def gpu(request, tmp_path, serve, engine):
    return Rig(request.param, tmp_path, serve, engine)


@pytest.fixture
def empty_hub():
    """A stand-in for a hub that gives no model. It has the gated team/gated, and knows the token `valid`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_gated, token = "/team/gated" in self.path, self.headers["Authorization"]
            self.send_response(401 if token != "Bearer valid" else 403 if is_gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    """Starts `weightcache run` on that code, with nothing preloaded unless `preload` says so."""
    with ExitStack() as stack:

        def start(code, *flags, preload="", words=None, prefix=(), env=None):
            script = write_script(tmp_path / "app" / "engine.py", code)
            flags = flags if preload is None else [f"--preload={preload}", *flags]
            command = [*prefix, *run_command(flags, *(words or [script]))]
            return stack.enter_context(Logged(command, tmp_path / "run.log", env, cwd=tmp_path))

        yield start
