"""The official vLLM and SGLang wheels, with no GPU.

Each command goes through the wheel's own entry point, parser and checks, up to where it would load weights.
The stand-ins for GPUs, kernels and weights are in ../inside.
"""

from contextlib import ExitStack, closing

import pytest
import transformers

from tests.support import wheels
from tests.support.wheel_nodes import SHAPE, Node, save_model
from weightcache.protocol.sockets import SocketDir


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session")
def open_wheel(request, home):
    opened = {}
    with ExitStack() as stack:

        def get(name):
            if not wheels.installed(name):
                if not request.config.getoption("install_engines"):
                    pytest.skip(f"needs {name}'s wheel; run `make test-engines`")
                wheels.install(name)
            if name not in opened:
                opened[name] = stack.enter_context(closing(wheels.Wheel(name, home)))
            return opened[name]

        yield get


@pytest.fixture
def wheel(open_wheel, name):
    return open_wheel(name)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def draft(tmp_path):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1, **SHAPE)
    return save_model(tmp_path / "draft", config)


@pytest.fixture
def node(wheel, model, socket_dir, cache_dir):
    return lambda *words, model=model, **options: Node(
        wheel, model, SocketDir(socket_dir), cache_dir, words, **options
    )
