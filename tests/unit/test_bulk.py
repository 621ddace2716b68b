"""Reads of cached and uncached files, on a real file system."""

import os
import random
import re
from pathlib import Path

import pytest

from weightcache import InvalidModelError
from weightcache.checkpoint.checkpoint import FileReader
from weightcache.memory.digests import Span
from weightcache_daemon.builder.bulk import BulkReader, _is_cached
from weightcache_daemon.builder.orders import tunables

MIB = 1 << 20
CONTENT = random.Random(0).randbytes(9 * MIB + 5)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "weights").write_bytes(CONTENT)
    reader = FileReader(path)
    try:
        os.preadv(reader.descriptor, [bytearray(1)], 0, os.RWF_NOWAIT)
    except OSError:
        pytest.skip("this file system does not tell what is cached")
    return reader


def mapped_kib(file):
    """None if it is not mapped."""
    found = re.search(
        rf"{re.escape(str(file.path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    return found and int(found[1])


def read(bulk, file, offset, size):
    bulk.read(Span(file, offset, size), memoryview(target := bytearray(size)))
    return target


def test_a_cached_file_is_copied_from_a_mapping_that_keeps_none_of_it(file, monkeypatch):
    monkeypatch.setattr(file, "read_into", None)
    with BulkReader([Span(file, 0, len(CONTENT))]) as bulk:
        for offset, size in [(0, MIB), (4 * MIB + 3, 5 * MIB + 2), (MIB - 8, 2 * MIB)]:
            assert read(bulk, file, offset, size) == CONTENT[offset : offset + size]
            assert mapped_kib(file) == 0
    assert mapped_kib(file) is None


def evict(file):
    os.fsync(file.descriptor)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("setting", ["", "off"])
def test_a_file_on_the_disk_is_read_past_the_page_cache(file, monkeypatch, setting):
    monkeypatch.setenv("WEIGHTCACHE_DIRECT_READS", setting)
    evict(file)
    with BulkReader([Span(file, 0, len(CONTENT))]) as bulk:
        for offset, size in [(4095, 8 * MIB), (0, MIB), (3, 9 * MIB), (4 * MIB + 3, 5 * MIB + 2)]:
            assert read(bulk, file, offset, size) == CONTENT[offset : offset + size]
        assert mapped_kib(file) is None
    assert all(_is_cached(file.descriptor, at * MIB) for at in range(9)) == (setting == "off")


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_file_that_has_become_shorter_is_an_error(file, is_cached):
    os.truncate(file.path, 5 * MIB)
    if not is_cached:
        evict(file)
    with BulkReader([Span(file, 0, len(CONTENT))]) as bulk, pytest.raises(InvalidModelError, match="shorter"):
        read(bulk, file, 4 * MIB, 2 * MIB)


def test_the_users_settings_for_glibc_are_kept_and_win(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", own := "glibc.cpu.x86_non_temporal_threshold=0x1000000")
    assert tunables()["GLIBC_TUNABLES"].split(":")[1:] == [own]
