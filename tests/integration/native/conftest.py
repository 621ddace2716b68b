"""Real keepers and launchers, with a scripted stand-in for SGLang."""

from contextlib import ExitStack

import pytest

from tests.support.native import Machine


@pytest.fixture
def make(tmp_path, socket_dir):
    with ExitStack() as stack:
        yield lambda name="a", **release: Machine(tmp_path / name, socket_dir / name, stack, **release)


@pytest.fixture
def machine(make):
    return make()
