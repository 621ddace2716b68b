"""The wheel on other Pythons, as engine images differ. `make test-pythons` names them."""

import subprocess
from contextlib import suppress

import pytest

from tests.install import main_job
from tests.install.environments import ENGINE_EXTRAS, Environment, requirement
from tools.sandbox import CACHE, ROOT, programs

# What depends most on the interpreter: buffers, forks, signals, asyncio and the collector.
SUITE = ["transports", "leases", "from_pretrained", "run", "stopping"]

pytestmark = pytest.mark.timeout(0)  # torch is gigabytes, and the inner tests have their own limits


def pytest_generate_tests(metafunc):
    unasked = pytest.param(None, marks=pytest.mark.skip("needs other Pythons; run `make test-pythons`"))
    metafunc.parametrize("version", metafunc.config.getoption("pythons").split() or [unasked], scope="module")


def _interpreter(version):
    name = f"python{version}"
    with suppress(FileNotFoundError):
        if subprocess.run([name, "--version"], capture_output=True).returncode == 0:  # a shim may not work
            return name
    return programs.install(name, f"python={version}") / name


@pytest.fixture(scope="module")
def environment(version, wheel):
    """Kept between runs, but for our own package."""
    found = Environment(CACHE / "pythons" / version)
    if not (found.folder / "bin/pip").exists():
        Environment.create(found.folder, _interpreter(version))
    assert found.run("python", "--version").startswith(f"Python {version}.")
    found.run("pip", "uninstall", "--yes", "weightcache")
    found.install(requirement(wheel.as_uri(), ENGINE_EXTRAS), "pytest", "pytest-timeout")
    return found


def test_the_main_job(environment, small_llama, socket_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(socket_dir))
    main_job.check(environment, small_llama, tmp_path)


def test_the_operators_command_says_what_it_lacks(environment, version):
    command = environment.command("weightcache-operator")
    (line,) = subprocess.run(command, capture_output=True, **environment.options).stderr.splitlines()
    assert ("Python 3.11 or newer" if version == "3.10" else "[operator]") in line


def test_the_loaders_and_the_daemons_own_tests(environment):
    files = [f"tests/integration/test_{name}.py" for name in SUITE]
    command = environment.command("python", "-m", "pytest", "-rfE", *files)
    assert subprocess.run(command, **environment.options | {"cwd": ROOT}).returncode == 0
