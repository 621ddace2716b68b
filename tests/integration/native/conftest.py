"""Real keepers and launchers, with a scripted stand-in for vLLM and SGLang."""

from contextlib import ExitStack

import pytest

from tests.support.native import Machine


@pytest.fixture
def make(tmp_path, socket_dir):
    with ExitStack() as stack:
        yield lambda engine, name="a", **versions: Machine(
            tmp_path / name, socket_dir / name, stack, engine, **versions
        )


@pytest.fixture(params=["vllm", "sglang"])
def machine(request, make):
    return make(request.param)


@pytest.fixture
def vllm(make):
    return make("vllm")
