import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import BytesReader, raw_bytes, run_digest
from weightcache import publish
from weightcache.engines.stored.extents import extents_of
from weightcache.engines.stored.job import Extent, View
from weightcache.memory import digests
from weightcache.memory.devices.host import Host
from weightcache.memory.digests import Span
from weightcache.memory.views import make_tensors
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache_daemon.builder import fill, layout

seeded = settings(derandomize=True, deadline=None, database=None)


def filled(segments, junk=0xFF):
    memory = [torch.full([segment.size], junk, dtype=torch.uint8) for segment in segments]
    found = fill.fill(Host(), segments, [each.data_ptr() for each in memory], lambda done: None)
    return memory, found


def manifest_of(segments):
    sized = [pb.Segment(size=segment.size) for segment in segments]
    manifest = pb.Manifest(version=1, segments=sized, tensors=layout.tensor_views(segments))
    manifests.check(manifest)
    return manifest


@seeded
@given(st.lists(st.integers(0, 5000), min_size=1), st.integers(512, 8192), st.integers(100, 3000))
def test_any_extents_land_whole_aligned_and_apart(sizes, segment_bytes, chunk_bytes):
    contents = {str(index): random.Random(index).randbytes(size) for index, size in enumerate(sizes)}
    extents = [
        Extent(Span(BytesReader(b"skip" + data), 4, len(data)), (View(name, "uint8", (len(data),), (1,)),))
        for name, data in contents.items()
    ]
    segments = layout.plan(extents, segment_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digests, "CHUNK_BYTES", chunk_bytes)
        memory, found = filled(segments)
        assert all(map(torch.equal, memory, filled(segments, junk=0x55)[0]))
        assert list(found.values()) == digests.of_spans(list(found))
    assert list(found.values()) == [run_digest(data, chunk_bytes) for data in contents.values()]

    manifest = manifest_of(segments)
    assert {name: raw_bytes(each) for name, each in make_tensors(manifest, memory, False).items()} == contents
    assert all(each.offset % layout.ALIGNMENT == 0 for each in manifest.tensors)
    for segment in segments:
        assert segment.size <= segment_bytes or sum(each.span.size > 0 for _, each in segment.extents) == 1


@st.composite
def views_of_one_storage(draw):
    storage = torch.frombuffer(bytearray(random.Random(0).randbytes(4096)), dtype=torch.uint8).clone()
    tensors = {}
    for index in range(draw(st.integers(1, 6))):
        typed = storage.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64])))
        axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), max_size=3))
        shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
        tensors[str(index)] = typed.as_strided(shape, strides, draw(st.integers(0, 100)))
    return storage, tensors


@settings(seeded, max_examples=300)
@given(views_of_one_storage(), st.booleans())
def test_any_views_keep_their_values_strides_and_sharing(drawn, copy):
    _, tensors = drawn
    segments = layout.plan(extents_of(publish(tensors)), segment_bytes=1024)
    memory, _ = filled(segments)
    manifest = manifest_of(segments)
    found = make_tensors(manifest, memory, copy)
    assert {name: each.stride() for name, each in found.items()} == {
        name: each.stride() for name, each in tensors.items()
    }
    assert all(torch.equal(found[name], each) for name, each in tensors.items())

    # A restarted keeper finds the extents again from the manifest alone.
    runs = manifests.runs_by_segment(manifest.tensors)
    for index, segment in enumerate(segments):
        placed = [(start, extent.span.size) for start, extent in segment.extents if extent.span.size]
        assert [(run.start, run.size) for run in runs[index] if run.size] == placed

    before = [each.clone() for each in memory]
    for group in (tensors, found):
        group["0"].fill_(7)
    assert all(torch.equal(found[name], each) for name, each in tensors.items())
    assert not copy or all(map(torch.equal, memory, before))


def test_autograd_sees_a_write_to_a_copy_through_its_other_name():
    base = torch.ones(4)
    segments = layout.plan(extents_of(publish({"base": base, "tied": base})))
    found = make_tensors(manifest_of(segments), filled(segments)[0], copy_all=True)
    loss = (torch.ones(4, requires_grad=True) * found["base"]).sum()
    found["tied"].fill_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_ties_are_stored_once():
    base = torch.arange(4096.0).reshape(64, 64)
    tensors = {"base": base, "tied": base, "turned": base.T, "wide": torch.ones(1).expand(9000)}
    (segment,) = layout.plan(extents_of(publish(tensors)))
    assert segment.size == base.nbytes + layout.ALIGNMENT


def test_a_failed_read_fails_the_fill():
    class Failing:
        def read_into(self, target, offset):
            raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        filled(layout.plan([Extent(Span(Failing(), 0, 10), ())]))
