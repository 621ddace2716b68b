import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.support import models
from tests.support.engines import Engine
from tests.support.processes import Keeper
from weightcache.tuning import caches


def pytest_addoption(parser):
    group = parser.getgroup("end-to-end tests")
    group.addoption(
        "--cluster",
        default="auto",
        choices=[
            "auto",
            "kind",
            "local",
            "local-with-image-volumes",
            "local-with-mixed-runtimes",
            "local-ipv6",
            "local-with-no-limits",
        ],
        help="which to start",
    )
    group.addoption(
        "--operator-archive", type=Path, help="a local cluster runs this weightcache-operator:dev"
    )
    group.addoption("--kubeconfig", type=Path, help="use this cluster instead of starting one")
    group.addoption("--image-prefix", default="", help="with --kubeconfig: where its nodes pull images from")
    parser.addoption("--pythons", default="", help="test the wheel on these too, as in '3.10 3.13'")
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests where they would skip")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two, so that the rest run while the cluster tests wait. Some GPU tests must run alone."""
    return 0 if torch.cuda.is_available() else 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.xdist_group("one cluster"))
        elif item.path.parent.name == "install":
            item.add_marker(pytest.mark.xdist_group("one set of environments"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        give_up = pytest.fail if item.config.getoption("require_gpu") else pytest.skip
        give_up("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test for want of something, except in CI, which must have it."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@contextmanager
def _without_settings(cache_dir):
    """Put back afterwards, as an attach changes the environment too."""
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("WEIGHTCACHE_")]:
            del os.environ[name]
        for name in caches._FOLDERS:  # the user's, or from an attach in a fixture that outlasts a test
            os.environ.pop(name, None)
        os.environ["WEIGHTCACHE_ON_LOSS"] = "continue"  # pytest attaches too, and outlives its keepers
        os.environ["WEIGHTCACHE_CACHE_DIR"] = str(cache_dir)
        yield


@contextmanager
def _reachable_folder():
    # Other users can reach it, unlike pytest's own folders.
    with tempfile.TemporaryDirectory(prefix="wc-cache") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="session", autouse=True)
def no_ambient_settings_between_tests():
    """Fixtures that outlast a test would otherwise write to the user's own cache folder."""
    with _reachable_folder() as folder, _without_settings(folder):
        yield


@pytest.fixture(autouse=True)
def no_ambient_settings(cache_dir):
    with _without_settings(cache_dir):
        yield


@pytest.fixture
def cache_dir():
    with _reachable_folder() as folder:
        yield folder


@pytest.fixture
def socket_dir():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="wc") as folder:
        yield Path(folder)


@pytest.fixture
def serve(socket_dir):
    """Starts keepers, in host memory unless a transport is given."""
    with ExitStack() as stack:

        def start(model, *flags, transport="memfd", folder=socket_dir, **options):
            return stack.enter_context(Keeper(model, folder, "--transport", transport, *flags, **options))

        yield start


@pytest.fixture
def engine(socket_dir):
    """Starts engines, each of which finds the keeper through its environment."""
    with ExitStack() as stack:

        def start(imports="", env=None, prefix=()):
            env = {"WEIGHTCACHE_SOCKET_DIR": str(socket_dir), **(env or {})}
            return stack.enter_context(Engine(imports, env, prefix))

        yield start


@pytest.fixture
def as_root(unavailable):
    if os.geteuid():
        unavailable("needs root, to act as other users and to make namespaces")


@pytest.fixture(scope="session")
def assorted():
    return models.assorted_tensors()


@pytest.fixture(scope="session")
def assorted_file(assorted, tmp_path_factory):
    path = tmp_path_factory.mktemp("assorted") / "weights.safetensors"
    save_file(assorted, path)
    return path


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    return models.save_small_llama(tmp_path_factory.mktemp("llama"))
