import os
import time

import pytest

from weightcache.protocol.sockets import STORE_COPY_PREFIX, SocketDir
from weightcache_operator.node_agent import prune, sync_folders


def test_a_folder_over_its_limit_loses_its_oldest_files_and_nothing_that_a_link_leads_to(tmp_path):
    folder, outside = tmp_path / "weightcache-a", tmp_path / "outside"
    for each in (folder, outside):
        each.mkdir()
    (outside / "kept").write_bytes(bytes(1 << 20))
    (folder / "link").symlink_to(outside)
    (folder / "keeper.lock").touch()
    for name in "abcd":
        (folder / name).write_bytes(os.urandom(100 << 10))
        time.sleep(0.02)  # the file system's clock is coarse
    prune(folder, 500 << 10)
    assert len(os.listdir(folder)) == 6
    prune(folder, 300 << 10)
    assert sorted(os.listdir(folder)) == ["c", "d", "keeper.lock", "link"]
    sync_folders(tmp_path, set())
    assert (folder.exists(), os.listdir(outside)) == (False, ["kept"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may write the label where SELinux is off")
def test_a_folder_gets_the_label_that_lets_pods_in_under_selinux(tmp_path):
    label = "system_u:object_r:container_file_t:s0"
    sync_folders(tmp_path, {"weightcache-a"}, label)
    assert os.getxattr(tmp_path / "weightcache-a", "security.selinux").rstrip(b"\0") == label.encode()


def write(*paths):
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.urandom(100 << 10))
        time.sleep(0.02)


def remaining(folder):
    return sorted(each.name for each in folder.glob("*/*"))


def test_a_manifest_outlasts_newer_compiled_kernels(tmp_path):
    write(SocketDir(tmp_path / "replica").manifest("model", 0), *(tmp_path / "caches" / at for at in "abc"))
    prune(tmp_path, 300 << 10)
    assert remaining(tmp_path) == ["c", "model.0.manifest"]


def test_so_does_the_config_of_a_model_from_a_store(tmp_path):
    write(tmp_path / f"{STORE_COPY_PREFIX}0" / "config.json", *(tmp_path / "caches" / at for at in "abc"))
    prune(tmp_path, 300 << 10)
    assert remaining(tmp_path) == ["c", "config.json"]


def test_manifests_are_no_way_around_the_limit(tmp_path):
    write(*(SocketDir(tmp_path / "replica").manifest("model", rank) for rank in range(4)))
    prune(tmp_path, 300 << 10)
    assert remaining(tmp_path) == ["model.2.manifest", "model.3.manifest"]
