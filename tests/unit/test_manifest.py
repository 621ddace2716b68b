import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightcache import ProtocolError
from weightcache.memory.views import make_tensors
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb

EXACT = dict(name="a", dtype="float32", shape=[128], strides=[1])
numbers = st.integers(0, 40) | st.sampled_from([512, 1 << 31, 1 << 62, (1 << 63) - 1, 1 << 63, (1 << 64) - 1])


def manifest(size=512, version=1, **view):
    return pb.Manifest(version=version, segments=[pb.Segment(size=size)], tensors=[pb.TensorView(**view)])


def as_a_loader(received, copy=False):
    manifests.check_outline(received)
    return make_tensors(received, [torch.zeros(512, dtype=torch.uint8)], copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 4}, "past the end"),
        ({"strides": [2]}, "past the end"),
        ({"offset": 1, "shape": [1]}, "not aligned"),
        ({"segment": 1}, "does not exist"),
        ({"strides": []}, "sizes and strides"),
        ({"dtype": "load"}, "unknown dtype"),
        ({"shape": [1 << 40, 1 << 40], "strides": [0, 0]}, "more elements than torch can count"),
        ({"size": 513}, "impossible size"),
        ({"version": 2}, "has version 2 and this loader reads version 1"),
    ],
)
def test_a_manifest_that_breaks_a_rule_is_refused(change, message):
    manifests.check(manifest(**EXACT))
    with pytest.raises(ProtocolError, match=message):
        manifests.check(manifest(**EXACT | change))
    with pytest.raises(ProtocolError, match=message):
        as_a_loader(manifest(**EXACT | change))


@settings(derandomize=True, deadline=None, database=None, max_examples=1500)
@given(
    st.sampled_from(sorted(manifests.ITEM_BYTES)),
    st.lists(st.tuples(numbers, numbers), max_size=3),
    numbers.map(lambda number: number & ~15) | numbers,
    st.booleans(),
)
def test_any_view_is_refused_or_lies_within_its_memory(dtype, axes, offset, copy):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    sent = manifest(name="a", dtype=dtype, shape=shape, strides=strides, offset=offset)
    received = pb.Manifest.FromString(sent.SerializeToString())
    try:
        tensor = as_a_loader(received, copy)["a"]
    except ProtocolError:
        with pytest.raises(ProtocolError):
            manifests.check(received)
        return
    assert (list(tensor.shape), list(tensor.stride())) == (shape, strides)
    if tensor.numel():
        last = tensor[(-1,) * len(shape)].data_ptr() + tensor.itemsize
        storage = tensor.untyped_storage()
        assert storage.data_ptr() <= tensor.data_ptr() < last <= storage.data_ptr() + storage.nbytes()


def test_item_sizes_are_torchs():
    assert {name: getattr(torch, name).itemsize for name in manifests.ITEM_BYTES} == manifests.ITEM_BYTES
