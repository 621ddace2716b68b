"""Where an engine's compilers are sent, and who can write there."""

import os
import subprocess
from unittest.mock import Mock

import pytest

from weightcache import ProtocolError, SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.tuning import caches
from weightcache_daemon.builder.warmup import sharing
from weightcache_daemon.cli import warmup
from weightcache_daemon.cli.main import build_parser

VARIABLES = ["FLASHINFER_WORKSPACE_BASE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"]


@pytest.fixture
def folder(cache_dir):
    for name in [*VARIABLES, "WEIGHTCACHE_CACHE_DIR"]:
        os.environ.pop(name, None)
    sharing.create(made := caches.CacheDir(cache_dir))
    return made


def follow(folder):
    caches.follow(pb.Preparation(cache_dir=os.fsencode(folder.path)))
    return [name for name in VARIABLES if os.environ.get(name, "").startswith(str(folder.compiled))]


def test_the_users_own_choice_stays_and_torchs_default_does_not(folder):
    os.environ |= {"TRITON_CACHE_DIR": "/mine", "TORCHINDUCTOR_CACHE_DIR": "/tmp/torchinductor_user"}
    assert follow(folder) == ["FLASHINFER_WORKSPACE_BASE", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"]
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    assert cache_dir() == str(folder.compiled / caches.software_key() / "inductor")


def test_it_can_be_turned_off(folder):
    os.environ["WEIGHTCACHE_CACHE_DIR"] = "off"
    assert follow(folder) == []


@pytest.mark.usefixtures("as_root")
def test_another_users_folder_is_used_only_when_it_is_named(folder):
    os.chown(folder.path, 1001, 1001)
    assert follow(folder) == []
    os.environ["WEIGHTCACHE_CACHE_DIR"] = str(folder.path)
    assert follow(folder) == VARIABLES


@pytest.mark.parametrize("place", [".", "not/there/yet"])
def test_a_folder_of_the_engines_own_needs_no_keeper(cache_dir, place, caplog):
    os.environ["WEIGHTCACHE_CACHE_DIR"] = str(cache_dir / place)
    assert follow(caches.CacheDir(cache_dir / place)) == VARIABLES
    assert os.path.isdir(os.path.dirname(os.environ["TRITON_CACHE_DIR"]))
    assert "compile caches" not in caplog.text


@pytest.mark.usefixtures("as_root")
@pytest.mark.parametrize(("owner", "mode"), [(1001, 0o755), (0, 0o1777)])
def test_a_folder_that_another_users_keeper_may_use_is_left_for_it(cache_dir, owner, mode, caplog):
    os.chown(cache_dir, owner, owner)
    cache_dir.chmod(mode)
    assert (follow(caches.CacheDir(cache_dir)), os.listdir(cache_dir)) == ([], [])
    assert f"no keeper has made {cache_dir}/compiled" in caplog.text


def test_a_folder_that_cannot_be_made_is_named(cache_dir, caplog):
    (cache_dir / "file").touch()
    os.environ["WEIGHTCACHE_CACHE_DIR"] = str(cache_dir / "file/caches")
    assert follow(caches.CacheDir(cache_dir / "file/caches")) == []
    assert f"cannot write to {cache_dir}/file/caches" in caplog.text


def test_another_release_of_a_compiler_gets_another_folder(tmp_path, monkeypatch):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for name in ("vllm-1.0.dist-info", "requests-1.0.dist-info", "vllm-1.1.dist-info"):
        (tmp_path / name).mkdir()
        keys.append(caches.software_key.__wrapped__())
    assert keys[0] == keys[1] != keys[2]


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """As under a uid that the image does not know."""
    for name in ("HOME", "XDG_CACHE_HOME", "WEIGHTCACHE_CACHE_DIR"):
        os.environ.pop(name, None)
    monkeypatch.setattr("pwd.getpwuid", Mock(side_effect=KeyError))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("homeless")
def test_a_keeper_with_no_home_keeps_its_caches_beside_its_sockets(socket_dir):
    settings = warmup.settings_from(build_parser().parse_args(["serve", "model"]), SocketDir(socket_dir))
    assert (settings.cache_dir, os.listdir()) == (str(socket_dir / "caches"), [])


@pytest.mark.usefixtures("homeless")
def test_an_engine_with_no_home_does_without_caches_that_are_there():
    os.environ["WEIGHTCACHE_CACHE_DIR"] = "~/caches"
    assert caches.locate(pb.Preparation()) is None


@pytest.mark.usefixtures("homeless")
def test_a_socket_folder_in_a_home_that_is_unknown_is_refused():
    with pytest.raises(SettingsError, match="~/sockets is in a home folder that is not known"):
        SocketDir.locate("~/sockets")


def test_a_tables_name_cannot_leave_the_folder(folder):
    assert folder.table({"gpu": "../.."}, "a" * 32).parents[1] == folder.tables
    with pytest.raises(ProtocolError):
        folder.table({}, "../" + "a" * 32)


@pytest.mark.usefixtures("as_root")
@pytest.mark.parametrize(("mode", "is_shared"), [(0o755, False), (0o1777, True)])
def test_others_can_write_to_the_compile_caches_only_if_the_folder_lets_them(cache_dir, mode, is_shared):
    cache_dir.chmod(mode)
    sharing.create(folder := caches.CacheDir(cache_dir))
    (folder.compiled / "module").mkdir(0o700)
    (folder.compiled / "module/lock").touch(0o600)
    sharing.open_up(folder)

    def can(script):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=cache_dir, user=1001, group=1001, capture_output=True
        )
        return done.returncode == 0

    assert can("echo >> compiled/module/lock; mkdir compiled/module/new") == is_shared
    assert not can("touch tables/planted")


def test_without_acls_engines_can_still_write_where_they_are_sent(folder, monkeypatch):
    monkeypatch.setattr(os, "setxattr", Mock(side_effect=OSError))  # a stand-in for such a file system
    folder.path.chmod(0o1777)
    sharing.create(folder)
    follow(folder)
    assert os.stat(os.path.dirname(os.environ["TRITON_CACHE_DIR"])).st_mode & 0o777 == 0o777
