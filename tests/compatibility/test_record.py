import subprocess

import pytest

from tests.compatibility import record
from tests.compatibility.stored import RELEASES


def test_this_release_is_recorded():
    assert record.this_release() in map(str, RELEASES), "run python -m tests.compatibility.record"


def test_a_recording_is_not_overwritten(tmp_path, monkeypatch):
    (tmp_path / record.this_release()).mkdir()
    monkeypatch.setattr(record, "FOLDER", tmp_path)
    with pytest.raises(SystemExit, match="is recorded already"):
        record.main([])


def test_only_a_release_with_no_tag_can_be_replaced(tmp_path):
    def git(*words):
        who = "-c", "user.name=test", "-c", "user.email=test@example.com"
        subprocess.run(["git", "-C", tmp_path, *who, *words], check=True)

    (target := tmp_path / "0.1.0").mkdir()
    git("init", "--quiet")
    git("commit", "--allow-empty", "--no-gpg-sign", "--message=first")
    assert record.objection(target, True, tmp_path) is None
    git("tag", "--no-sign", "v0.1.0")
    assert "is out, as the tag v0.1.0" in record.objection(target, True, tmp_path)
