import hashlib
import subprocess
import tarfile

import pytest

from sandbox import CannotRunError, tools


def publish(path, checksum=None):
    digest = checksum or hashlib.sha256(path.read_bytes()).hexdigest()
    path.with_name(f"{path.name}.sum").write_text(f"{'1' * 64}  another\n{digest}  {path.name}\n")
    return path.as_uri()


@pytest.fixture
def program(tmp_path):
    (tmp_path / "build").write_text("#!/bin/sh\necho ran\n")
    return tmp_path / "build"


@pytest.mark.parametrize("packed", [None, "tool", "linux-amd64/tool"])
def test_a_download_can_be_run(program, tmp_path, packed):
    if packed:
        with tarfile.open(tmp_path / "release.tar.gz", "w:gz") as archive:
            archive.add(program, packed)
    url = publish(tmp_path / "release.tar.gz" if packed else program)
    assert subprocess.check_output([tools.download(url, "{name}.sum", tmp_path / "bin/tool")]) == b"ran\n"


def test_a_download_that_fails_its_checksum_is_not_kept(program, tmp_path):
    with pytest.raises(CannotRunError, match="checksum"):
        tools.download(publish(program, "0" * 64), "{name}.sum", tmp_path / "tool")
    assert not (tmp_path / "tool").exists()
