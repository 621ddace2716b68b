"""The public surface only grows."""

import argparse
import json
from types import SimpleNamespace

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.stored import RETIRED, ROOT
from tests.compatibility.surface import PARTS, breaks, commands, outputs, protocol, python, schemas
from weightcache.protocol import messages as pb
from weightcache_operator.api import crd, names


@pytest.mark.parametrize("part", PARTS)
def test_nothing_has_gone_and_nothing_more_is_required(release, part):
    if not (release.path / f"surface/{part}.txt").exists():
        pytest.skip(f"release {release} is older than this part of the surface")
    assert breaks(promised(release, part), set(PARTS[part]())) == []


def promised(release, part):
    return {line for line in release.lines(f"surface/{part}.txt") if not RETIRED.search(line)}


def changes(before, now):
    return breaks(set(before), set(now))


@pytest.mark.parametrize(
    ("later", "found"),
    [
        (lambda folder, rank=0, *, wait=1, more=None: 0, None),
        (lambda folder=None, rank=0, wait=1: 0, None),
        (lambda folder, rank=0: 0, "gone: attach takes wait by name"),
        (lambda folder, more=0, rank=0, *, wait=1: 0, "gone: attach takes rank at position 1"),
        (lambda folder, rank=1, *, wait=1: 0, "gone: attach defaults rank to 0"),
        (lambda folder, rank=0, *, wait=1, more: 0, "new: attach requires more"),
    ],
)
def test_a_changed_signature_is_judged(later, found):
    def described(function):
        return python.describe(SimpleNamespace(__all__=["attach"], attach=function))

    broken = changes(described(lambda folder, rank=0, *, wait=1: 0), described(later))
    assert found in broken if found else not broken


def test_a_lost_flag_or_choice_and_a_newly_required_flag_are_found():
    def described(**flags):
        parser = argparse.ArgumentParser()
        for name, options in flags.items():
            parser.add_argument(f"--{name}", **options)
        return set(commands.describe_parser("serve", parser))

    before = described(device={"choices": ["cpu", "cuda"]})
    assert not breaks(before, described(device={"choices": ["cpu", "cuda", "tpu"]}, more={}))
    assert "gone: serve --device" in breaks(before, described())
    assert breaks(before, described(device={"choices": ["cuda"]}, more={"required": True})) == [
        "gone: serve --device accepts cpu",
        "new: serve requires --more",
    ]


@pytest.mark.parametrize(
    "change", [{"number": 99}, {"name": "other"}, {"type": descriptor_pb2.FieldDescriptorProto.TYPE_UINT32}]
)
def test_a_renumbered_renamed_or_narrowed_field_is_found(change):
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.Segment.DESCRIPTOR.file.serialized_pb)
    size = next(each for each in file.message_type if each.name == "Segment").field[0]
    size.MergeFrom(descriptor_pb2.FieldDescriptorProto(**change))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    described = map(
        protocol.describe_message,
        (pb.Segment.DESCRIPTOR, pool.FindMessageTypeByName("weightcache.v1.Segment")),
    )
    assert changes(*described) == ["gone: weightcache.v1.Segment.size = 1: uint64"]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda spec: spec["properties"].update(more={"type": "object", "required": ["name"]}), None),
        (lambda spec: spec["properties"]["gpus"].update(maximum=1 << 20), None),
        (lambda spec: spec["properties"].pop("gpus"), "gone: v1alpha1.spec.gpus"),
        (
            lambda spec: spec["properties"]["gpus"].update(type="string"),
            "gone: v1alpha1.spec.gpus may be of type integer",
        ),
        (
            lambda spec: spec["properties"]["gpus"].update(maximum=2),
            "new: v1alpha1.spec.gpus requires maximum 2",
        ),
        (
            lambda spec: spec["properties"]["tier"]["enum"].remove("Host"),
            'gone: v1alpha1.spec.tier accepts "Host"',
        ),
        (lambda spec: spec["required"].append("gpus"), "new: v1alpha1.spec requires field gpus"),
    ],
)
def test_a_changed_crd_is_judged(change, found):
    later = json.loads(json.dumps(crd.definition()))
    change(later["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
    broken = changes(schemas.describe_crd(), schemas.describe_crd(later))
    assert found in broken if found else not broken


def test_a_lost_chart_value_and_a_required_one_with_no_default_are_found():
    later = json.loads((ROOT / "charts/weightcache/values.schema.json").read_bytes())
    del later["properties"]["imageVolumes"]
    later["required"] += ["licence", "namespaces"]
    assert changes(schemas.describe_chart(), schemas.describe_chart(later)) == [
        "gone: values.imageVolumes may be of type boolean",
        "new: values requires field licence",
    ]


def test_a_retyped_key_and_a_lost_metric_label_are_found():
    keys = (outputs.describe_json("", {"shards": [{"rank": rank}]}) for rank in (0, "0"))
    assert changes(*keys) == ["gone: .shards[].rank is int"]
    texts = 'weightcache_parked{rank="0"} 1', 'weightcache_parked{shard="0"} 1'
    metrics = (outputs.describe_metrics(text_string_to_metric_families(text)) for text in texts)
    assert changes(*metrics) == ["gone: metric weightcache_parked has the label rank"]


def test_a_renamed_label_is_found(release, monkeypatch):
    monkeypatch.setattr(names, "CACHE_LABEL", "weightcache.io/name")
    assert changes(promised(release, "words"), PARTS["words"]()) == ["gone: label weightcache.io/cache"]
