import subprocess

import pytest

from tests.install import main_job


@pytest.mark.parametrize("route", ["from_wheel", "from_git"])
def test_a_new_install_serves_a_model_to_an_engine_and_to_its_successor(
    request, route, small_llama, socket_dir, tmp_path, monkeypatch
):
    environment = request.getfixturevalue(route)
    assert not environment.has("kopf")
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(socket_dir))
    main_job.check(environment, small_llama, tmp_path)


def test_the_operators_command_names_the_extra_that_it_lacks(from_wheel):
    command = from_wheel.command("weightcache-operator", "--help")
    done = subprocess.run(command, capture_output=True, **from_wheel.options)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.endswith("install weightcache with its extra [operator]")
