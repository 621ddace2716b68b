"""What happens beside a keeper costs neither its cache nor an engine that waits for it."""

import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import weightcache
from tests.support.models import save_constant
from tests.support.processes import eventually, with_tmpfs
from weightcache.client import lease
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.keeper.builds.scratch import scratch_folder

ENDLESS = "import time\ndef warm_up(request):\n    time.sleep(600)\n"


def value(folder, **options):
    return weightcache.attach(folder, **options).tensors["weight"][0].item()


def test_a_reload_outlives_the_temporary_folder(serve, file, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    keeper = serve(file, env={"TMPDIR": str(scratch)}).ready()
    shutil.rmtree(scratch)
    save_constant(file, 2)
    assert value(keeper.folder) == 2


def test_names_reach_the_log_and_the_status_as_plain_text(serve, file):
    keeper = serve(file.parent, "--name", "a\nNAME \x1b[31m").ready()
    file.rename(file.with_name("b\nFILE \x9b31m.safetensors")).write_bytes(b"")
    with pytest.raises(weightcache.UnavailableError, match=r"b\\nFILE \\x9b31m"):
        value(keeper.folder)
    for text in (keeper.command("status").stdout, keeper.stop().stdout):
        assert r"a\nNAME \x1b[31m" in text
        assert r"b\nFILE \x9b31m" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_each_want_of_inodes_is_named(serve, file, tmp_path, as_root):
    (disk := tmp_path / "disk").mkdir()
    for inodes in count(1):
        env = {"TMPDIR": str(disk), "WEIGHTCACHE_CACHE_DIR": str(disk / "caches")}
        keeper = serve(file, folder=disk / "s", env=env, prefix=with_tmpfs(disk, f"nr_inodes={inodes}"))
        if any(line.startswith("Ready") for line in keeper.process.stdout):
            break
        said = keeper.finished().stderr
        assert "No space left on device" in said.splitlines()[-1]
        assert "Traceback" not in said
    assert inodes > 3


def test_no_place_for_a_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/dev/null"])
    with pytest.raises(BuilderError, match=r"cannot make a temporary folder: No usable .* set TMPDIR"):
        scratch_folder()


def test_an_old_keeper_leaves_the_files_in_a_folder_that_was_made_anew(serve, file, socket_dir):
    old = serve(file, folder=(folder := socket_dir / "s")).ready()
    shutil.rmtree(folder)
    new = serve(file, folder=folder).ready()
    files = sorted(os.listdir(folder))
    assert old.stop().returncode == 0
    assert sorted(os.listdir(folder)) == files
    assert (new.status().ready, value(folder)) == (True, 1)


def test_keepers_in_two_folders_whose_paths_are_too_long_for_a_socket_work_and_are_told_apart(
    serve, file, socket_dir
):
    keepers = {name: serve(file, "--name", name, folder=socket_dir / (name * 200)) for name in "ab"}
    for keeper in keepers.values():
        keeper.ready()
    names = [*keepers] * 200
    assert [keepers[name].status().config.model for name in names] == names
    assert value(keepers["a"].folder) == 1
    assert [keepers["a"].command(each).returncode for each in ("status", "reload", "doctor")] == [0, 0, 0]


@pytest.mark.parametrize(("stop", "timeout"), [(signal.SIGKILL, None), (signal.SIGTERM, 300)])
def test_a_waiting_engine_attaches_to_the_keepers_successor(
    serve, file, tmp_path, caplog, monkeypatch, stop, timeout
):
    caplog.set_level("INFO", "weightcache")
    monkeypatch.setattr(lease, "_SUCCESSOR_SECONDS", 300)
    (tmp_path / "endless.py").write_text(ENDLESS)
    first = serve(file, f"--warmup={tmp_path}/endless.py:warm_up")
    eventually(lambda: first.status().stage)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(value, first.folder, timeout=timeout)
        eventually(lambda: "waiting for the keeper" in caplog.text)
        # By then the time in which a keeper must appear has run out.
        with pytest.raises(TimeoutError):
            waiter.result(lease._APPEAR_SECONDS)
        first.process.send_signal(stop)
        first.process.wait()
        serve(file)
        assert waiter.result() == 1


def test_a_timeout_holds_against_a_keeper_that_hangs(serve, file, monkeypatch):
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 1e6)
    keeper = serve(file).ready()
    keeper.process.send_signal(signal.SIGSTOP)
    with pytest.raises(weightcache.UnavailableError, match="timed out"):
        value(keeper.folder, timeout=1)
