"""What the packer keeps of a library and of a wheel's needs, and how its parts come together again."""

import io
import struct
import subprocess
import tarfile

import pytest

from tools.pack import kernels, wheels
from tools.pack.__main__ import HERE, write_parts
from tools.pack.kernels import CUBIN, PTX


def fatbin(*images):
    body = b"".join(
        struct.pack("<H2xIQI8xI32x", kind, 64, len(code), 0, arch) + code for kind, arch, code in images
    )
    return kernels.FATBIN + struct.pack("<Q", len(body)) + body


def trimmed(arch, *images):
    """The code that is left between two other files, which must not move."""
    before, after = b"host code" + fatbin((CUBIN, arch, b"first")), fatbin((CUBIN, arch, b"last"))
    library = bytearray(before + fatbin(*images) + after)
    size = len(library)
    kernels.trim(library, arch, lambda ptx: fatbin((CUBIN, arch, ptx.upper())))
    assert (len(library), library[: len(before)], library[-len(after) :]) == (size, before, after)
    _, (_, left), _ = kernels.fatbins(library)
    return [bytes(library[each.code]) for each in left if any(library[each.code])]


@pytest.mark.parametrize(
    ("arch", "left"), [(86, [b"ampere"]), (90, [b"hopper"]), (120, [b"NEWER PTX"]), (75, [])]
)
def test_a_gpu_keeps_its_own_machine_code_or_gets_some_from_the_newest_ptx(arch, left):
    images = [
        (PTX, 90, b"newer ptx"),
        (PTX, 80, b"older ptx"),
        (CUBIN, 80, b"ampere"),
        (CUBIN, 90, b"hopper"),
    ]
    assert trimmed(arch, *images, (CUBIN, 100, b"blackwell")) == left


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        (b"flash_fwd_hdim64_bf16_paged_sm90_cu", True),
        (b"flash_fwd_hdim128_e4m3_paged_split_sm90_cu", True),
        (b"_ZN16marlin_moe_wna166MarlinILl1125899906909960E", True),
        (b"_ZN16marlin_moe_wna166MarlinILl1125899906910725E", False),
        (b"flash_fwd_hdim128_fp16_paged_sm90_cu", False),
        (b"flash_fwd_hdim64_512_bf16_sm90_cu", False),
    ],
)
def test_kernels_for_bfloat16_and_fp8_stay(name, kept):
    assert trimmed(90, (CUBIN, 90, name)) == [name] * kept


def test_machine_code_never_overwrites_the_next_file():
    with pytest.raises(ValueError, match="does not fit"):
        kernels.trim(bytearray(fatbin((PTX, 80, b"ptx"))), 90, lambda ptx: bytes(1000))


def test_both_of_pips_listings_are_read():
    freeze = "# a comment\n-e /src\ntorch==2.11.0+cu130\nHuggingface_Hub==1.33.0\nours @ file:///ours.whl\n"
    assert wheels.installed(freeze) == {"torch": "2.11.0+cu130", "huggingface-hub": "1.33.0", "ours": ""}
    assert wheels.installed("Package Version\n------- -------\nPyYAML  6.0.3\n")["pyyaml"] == "6.0.3"


def test_needs_follow_the_machines_python_and_the_extras():
    requires = ["a", "b; python_version > '3.13'", "c; python_version < '3.14'", "d; extra == 'x'"]
    assert [need.name for need in wheels.applying(requires, (), "3.14")] == ["a", "b"]
    assert [need.name for need in wheels.applying(requires, {"x"}, "3.12")] == ["a", "c", "d"]


def test_parts_may_arrive_at_different_times(tmp_path):
    archive, site, script = io.BytesIO(), tmp_path / "the site", tmp_path / "activate.sh"
    with tarfile.open(fileobj=archive, mode="w:xz") as tar:
        tar.add(__file__, "file")
    write_parts(archive.getvalue(), "name-1", len(archive.getvalue()) // 11, tmp_path)
    script.write_bytes((HERE / "activate.sh").read_bytes())

    def activate():
        command = ["bash", "-c", 'source "$@" && echo "$PYTHONPATH"', "", script, "name-1", site]
        return subprocess.run(command, capture_output=True, text=True)

    late, *early = sorted(tmp_path.glob("name-1.*"))
    aside = late.rename(tmp_path / "aside")
    assert "lacks parts" in activate().stderr
    for part in early:
        part.unlink()
    aside.rename(late)
    assert activate().stdout.split(":")[0].strip() == str(site)
    assert (site / "file").read_text().startswith(f'"""{__doc__}')
