"""Today's operator, on each release's WeightCaches."""

import pytest
from pydantic import ValidationError

from tests.compatibility.losses import losses
from tests.support.snapshots import replica, snapshot
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.wiring import spec_hash

PARTS = ("metadata", "spec", "status")


def lost_in_reading(body):
    return losses({part: body[part] for part in PARTS}, WeightCache.model_validate(body).to_json())


def test_they_are_read_whole(release):
    objects = release.objects()
    assert {name: lost_in_reading(body) for name, body in objects.items()} == {name: [] for name in objects}
    spec = WeightCache.model_validate(objects["pipeline"]).spec
    assert (spec.components[0].tier, spec.warmup.max_tokens, spec.residency.gpu_memory) == (
        "Host",
        4096,
        "20Gi",
    )


def test_a_dropped_field_or_a_changed_value_would_show(release):
    body = release.objects()["least"]
    body["spec"] |= {"dropped": 1, "gpus": "2"}
    assert lost_in_reading(body) == [".spec.gpus was '2' and is 2", ".spec.dropped is gone"]


def test_an_upgrade_does_not_take_their_specs_for_changed(release):
    hashes = release.json("spec-hashes.json")
    for name, body in release.objects().items():
        owner = WeightCache.model_validate(body)
        daemon = replica(owner)
        daemon.body["metadata"]["annotations"]["weightcache.io/spec-hash"] = hashes[name]
        assert snapshot(owner).has_current_spec(daemon)
        assert not snapshot(owner.with_spec(owner.spec.model_copy(update={"gpus": 9}))).has_current_spec(
            daemon
        )


def test_fields_of_a_later_release_are_ignored(release):
    body = release.objects()["pipeline"]
    before, spec, status = WeightCache.model_validate(body), body["spec"], body["status"]
    inner = (spec["engine"], spec["components"][0], spec["podTemplate"], spec["residency"], spec["warmup"])
    for part in (body, spec, status, *inner, status["replicaStatuses"][0], status["conditions"][0]):
        part["later"] = {"field": [1]}
    after = WeightCache.model_validate(body)
    assert (after, spec_hash(after.spec)) == (before, spec_hash(before.spec))


def test_a_choice_of_a_later_release_is_named_and_not_guessed_at(release):
    body = release.objects()["least"]
    body["spec"]["transport"] = "later"
    with pytest.raises(ValidationError, match=r"spec\.transport\n.*'later'"):
        WeightCache.model_validate(body)
