"""The clean-up's verdict, from NVML's readings."""

import pytest

from weightcache.protocol import messages as pb
from weightcache_daemon.keeper.builds.cleanup import ExporterUse, Footprint, judge

MIB = 1 << 20


def readings(device, **held):
    """In MiB. `a` is the first builder, `b` the second and `z` another shard's."""
    holders = [pb.Holder(builder=mark, pid=ord(mark), used_bytes=size * MIB) for mark, size in held.items()]
    return pb.Readings(used_bytes={"GPU-1": device * MIB}, holders=holders)


def exporter(had, has):
    return ExporterUse(ord("a"), 1000 * MIB, pb.Swept(before_bytes=had * MIB, after_bytes=has * MIB))


@pytest.mark.parametrize(
    ("stays", "before", "after", "reason", "words"),
    [
        (
            None,
            readings(1900, a=900),
            readings(1000),
            "BuilderExited",
            "900.0MiB beyond the weights before, 0B",
        ),
        (None, readings(1900, a=900), readings(9000, z=500), "BuilderExited", "900.0MiB beyond"),
        (None, readings(9000, a=900), readings(1500, b=500), "WorkspaceHeld", "process 98"),
        (
            None,
            readings(1900),
            readings(1000),
            "BuilderExited",
            "1.9GiB on the whole GPU before, 1000.0MiB after",
        ),
        (
            exporter(100, 0),
            readings(2500, a=1600, b=900),
            readings(9000, a=1500),
            "ExporterIdle",
            "500.0MiB after",
        ),
        (exporter(100, 0), readings(9000, a=1600), readings(1600, a=1600), "WorkspaceHeld", "holds 100.0MiB"),
        (exporter(100, 32), readings(1600, a=1600), readings(1532, a=1532), "WorkspaceHeld", "holds 32.0MiB"),
        (exporter(100, 32), readings(1600), readings(1532), "WorkspaceHeld", "holds 32.0MiB"),
        (exporter(100, 0), readings(1600), readings(9000), "ExporterIdle", "on the whole GPU"),
    ],
    ids=[
        "exited",
        "others have grown",
        "others have shrunk, and a child stays",
        "NVML shows none of our processes",
        "exporter, while others have grown",
        "the driver got nothing back",
        "a workspace stays",
        "a workspace stays, unseen by NVML",
        "exporter, unseen by NVML",
    ],
)
def test_only_the_shards_own_processes_decide(stays, before, after, reason, words):
    verdict = judge(Footprint("GPU-1", {"a", "b"}, stays), before, after).verdict
    assert (verdict.status, verdict.reason) == (reason != "WorkspaceHeld", reason)
    assert words in verdict.message


@pytest.mark.parametrize("stays", [None, exporter(0, 0)])
@pytest.mark.parametrize("before", [pb.Readings(), readings(1600, a=1600)])
def test_without_nvml_no_figure_is_made_up(stays, before):
    result = judge(Footprint("GPU-1", {"a"}, stays), before, pb.Readings())
    assert not result.HasField("after_bytes")
    assert "not measured" in result.verdict.message
