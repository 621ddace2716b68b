import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightcache import ProtocolError
from weightcache.devices.host import Host
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache_daemon.builder import fill, layout
from weightcache_daemon.engines.base import Extent, View
from weightcache_daemon.engines.tensors import extents_of


class BytesReader:
    def __init__(self, data):
        self.data = data

    def read_into(self, target, offset):
        target[:] = self.data[offset : offset + len(target)]


def filled(segments, junk=0xFF):
    memory = [torch.full([segment.size], junk, dtype=torch.uint8) for segment in segments]
    digests = fill.fill(Host(), segments, [each.data_ptr() for each in memory], lambda done: None)
    return memory, digests


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 5000), min_size=1), st.integers(512, 8192), st.integers(100, 3000))
def test_any_extents_land_whole_aligned_and_apart(sizes, segment_bytes, block_bytes):
    contents = {str(index): random.Random(index).randbytes(size) for index, size in enumerate(sizes)}
    extents = [
        Extent(BytesReader(b"skip" + data), 4, len(data), (View(name, "uint8", (len(data),), (1,)),))
        for name, data in contents.items()
    ]
    segments = layout.plan(extents, segment_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fill, "BLOCK_BYTES", block_bytes)
        memory, digests = filled(segments)
        assert filled(segments, junk=0x55)[1] == digests

    views = list(layout.tensor_views(segments))
    sized = [pb.Segment(size=segment.size) for segment in segments]
    manifests.check(pb.Manifest(version=1, segments=sized, tensors=views))
    assert {
        each.name: bytes(memory[each.segment][each.offset :][: each.shape[0]].numpy()) for each in views
    } == contents
    assert all(each.offset % layout.ALIGNMENT == 0 for each in views)
    for segment in segments:
        assert segment.size <= segment_bytes or sum(extent.size > 0 for _, extent in segment.extents) == 1


def test_ties_views_and_strides_survive_and_are_stored_once():
    base = torch.arange(4096.0).reshape(64, 64)
    tensors = {
        "base": base,
        "tied": base,
        "turned": base.T,
        "part": base[3:9, 5::2],
        "wide": torch.ones(1).expand(9),
    }
    (segment,) = segments = layout.plan(extents_of(tensors))
    assert segment.size == base.nbytes + layout.ALIGNMENT
    memory = filled(segments)[0][0].view(torch.float32)
    for view in layout.tensor_views(segments):
        found = memory.as_strided(view.shape[:], view.strides[:], view.offset // 4)
        assert found.stride() == tensors[view.name].stride()
        assert torch.equal(found, tensors[view.name])


def test_a_failed_read_fails_the_fill():
    class Failing:
        def read_into(self, target, offset):
            raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        filled(layout.plan([Extent(Failing(), 0, 10, ())]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 4}, "past the end"),
        ({"strides": [2]}, "past the end"),
        ({"offset": 1, "shape": [1]}, "not aligned"),
        ({"segment": 1}, "does not exist"),
        ({"strides": []}, "sizes and strides"),
        ({"dtype": "load"}, "unknown dtype"),
    ],
)
def test_a_tensor_outside_its_segment_is_refused(change, message):
    def manifest(**view):
        return pb.Manifest(version=1, segments=[pb.Segment(size=512)], tensors=[pb.TensorView(**view)])

    exact = dict(name="a", dtype="float32", shape=[128], strides=[1])
    manifests.check(manifest(**exact))
    with pytest.raises(ProtocolError, match=message):
        manifests.check(manifest(**exact | change))


def test_item_sizes_are_torchs():
    assert {name: getattr(torch, name).itemsize for name in manifests.ITEM_BYTES} == manifests.ITEM_BYTES
