import subprocess

from tests.install import main_job


def test_a_new_install_serves_a_model_to_an_engine_and_to_its_successor(
    from_wheel, small_llama, socket_dir, tmp_path, monkeypatch
):
    assert not from_wheel.has("kopf")
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(socket_dir))
    main_job.check(from_wheel, small_llama, tmp_path)


def test_the_operators_command_names_the_extra_that_it_lacks(from_wheel):
    command = from_wheel.command("weightcache-operator", "--help")
    done = subprocess.run(command, capture_output=True, **from_wheel.options)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.endswith("install weightcache with its extra [operator]")
