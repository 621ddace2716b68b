"""The loader and the keeper run with whichever protobuf an engine's image has."""

import subprocess
import sys

import pytest

from tests.support.models import save_constant
from tests.support.pauses import python_path


@pytest.mark.parametrize("release", ["4.21.*", "5.*", "6.*", "7.*"])
def test_each_major_version(serve, engine, tmp_path, unavailable, release):
    install = [sys.executable, "-m", "pip", "install", f"--target={tmp_path / 'lib'}", f"protobuf=={release}"]
    if subprocess.run(install, capture_output=True).returncode:
        unavailable(f"cannot install protobuf {release}")
    env = {"PYTHONPATH": python_path(tmp_path / "lib")}
    user, file = engine("import google.protobuf", env=env), save_constant(tmp_path / "model.safetensors", 1)
    assert user.run("google.protobuf.__version__").startswith(release[:-1])
    for value, keepers_env in ((1, {}), (2, env)):
        keeper = serve(file, env=keepers_env).ready()
        save_constant(file, value)
        attach = f"weightcache.attach(wanted=weightcache.Wanted(model='{file}')).tensors['weight'][0].item()"
        assert user.run(attach) == value
        assert keeper.stop().stderr == ""
