import io
import tarfile

import pytest

from weightcache_daemon.builder.engine.seeds import unpack_new_files


def archive_of(*names, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.mtime, member.size = kind, 0o4777, 1000, 3
            tar.addfile(member, io.BytesIO(b"new"))
    data.seek(0)
    return tarfile.open(fileobj=data)


def test_new_files_keep_their_times_and_those_that_are_there_stay(tmp_path):
    (tmp_path / "old").write_text("old")
    unpack_new_files(archive_of("./old", "./deep/kernel.so"), tmp_path)
    unpack_new_files(archive_of("pipe", kind=tarfile.FIFOTYPE), tmp_path)
    assert {at.name: at.read_text() for at in tmp_path.rglob("*") if not at.is_dir()} == {
        "old": "old",
        "kernel.so": "new",
    }
    found = (tmp_path / "deep/kernel.so").stat()
    assert (found.st_mtime, found.st_mode & 0o7777) == (1000, 0o755)


@pytest.mark.parametrize("name", ["../out", "{}/out", "link/out"])
def test_nothing_lands_outside_the_folder(tmp_path, name):
    (folder := tmp_path / "caches").mkdir()
    (folder / "link").symlink_to(tmp_path)
    with pytest.raises(tarfile.TarError, match="outside the caches"):
        unpack_new_files(archive_of(name.format(tmp_path)), folder)
    assert not (tmp_path / "out").exists()
