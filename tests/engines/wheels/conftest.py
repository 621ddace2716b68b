"""The official SGLang wheel, with no GPU.

Each command goes through the wheel's own entry point, parser and checks, up to where it would load weights.
The stand-ins for GPUs, kernels and weights are in ../inside.
"""

from contextlib import closing

import pytest

from tests.support import wheels
from tests.support.wheel_nodes import Node, save_model
from weightcache.protocol.sockets import SocketDir


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session")
def wheel(request, home):
    if not wheels.is_installed():
        if not request.config.getoption("install_engines"):
            pytest.skip("needs SGLang's wheel; run `make test-engines`")
        wheels.install()
    with closing(wheels.Wheel(home)) as opened:
        yield opened


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def node(wheel, model, socket_dir, cache_dir):
    return lambda *words, model=model, **options: Node(
        wheel, model, SocketDir(socket_dir), cache_dir, words, **options
    )
