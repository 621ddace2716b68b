"""What the wheel, the sdist and the chart's archive hold."""

import email
import tarfile
import zipfile

import yaml
from packaging.requirements import Requirement

from tools.sandbox import ROOT, chart

PACKAGES = ("loader/weightcache", "daemon/weightcache_daemon", "operator/weightcache_operator")


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def metadata(wheel):
    (text,) = (text for name, text in contents(wheel).items() if name.endswith(".dist-info/METADATA"))
    return email.message_from_bytes(text)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder.parent)) for path in found}


def test_the_wheel_has_every_file_of_the_three_packages_and_no_other(wheel):
    shipped = {name for name in contents(wheel) if ".dist-info/" not in name}
    assert shipped == {name for package in PACKAGES for name in files_in(ROOT / package)}


def test_the_sdist_builds_the_same_wheel(builder, wheel, tmp_path):
    builder.run("python", "-m", "build", "--outdir", tmp_path, ROOT)  # the sdist, and a wheel from that
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_a_git_url_builds_the_same_wheel(builder, wheel, git_url, tmp_path):
    builder.run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, git_url)
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_no_extra_asks_an_index_for_our_own_name(wheel):
    """Whatever an index has under that name is not ours."""
    needed = {Requirement(line).name for line in metadata(wheel).get_all("Requires-Dist")}
    assert "torch" in needed
    assert "weightcache" not in needed


def test_the_charts_archive_is_whole_and_has_the_wheels_version(wheel, tmp_path):
    with tarfile.open(chart.package(tmp_path)) as archive:
        assert set(archive.getnames()) == files_in(chart.SOURCE)
        described = yaml.safe_load(archive.extractfile("weightcache/Chart.yaml"))
    assert described["version"] == described["appVersion"] == metadata(wheel)["Version"]
