import shutil
import subprocess

import pytest

from tests.install.environments import ENGINE_EXTRAS, Environment, requirement, torch_in_use
from tools.sandbox import ROOT


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Makes a new environment with these requirements. They are too large to leave behind."""
    folder = tmp_path_factory.mktemp("environments")

    def make(name, *requirements):
        environment = Environment.create(folder / name)
        environment.install(*requirements)
        return environment

    yield make
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def builder(fresh, unavailable):
    try:
        return fresh("builder", "build")
    except AssertionError as error:
        unavailable(f"needs a package index: {error}")


@pytest.fixture(scope="session")
def wheel(builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    builder.run("pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="session")
def from_wheel(fresh, wheel):
    return fresh("wheel", requirement(wheel.as_uri(), ENGINE_EXTRAS), torch_in_use())


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    """The repository is a new one, so that it has the changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", f"--git-dir={folder / '.git'}", *(word for each in settings for word in ("-c", each))]
    for step in (["add", "--all"], ["commit", "--quiet", "--message=test"]):
        subprocess.run([*git, "--work-tree=.", *step], cwd=ROOT, check=True)
    return folder.as_uri().replace("file://", "git+file://localhost")  # older pips refuse one with no host
