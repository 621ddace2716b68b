"""The real API server takes each release's WeightCaches, and prunes nothing from them."""

import json

import pytest

from tests.compatibility.losses import losses
from tests.compatibility.stored import RELEASES
from tools.sandbox.cluster import CommandError


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_stored_objects_are_accepted_whole(namespace, release):
    cluster, objects = namespace("restricted"), release.objects()

    def create(body, *flags, **spec):
        new = {**body, "metadata": {"name": body["metadata"]["name"]}, "spec": body["spec"] | spec}
        return json.loads(cluster.kubectl("create", "-f", "-", "-o", "json", *flags, stdin=json.dumps(new)))

    for body in objects.values():
        assert losses(body["spec"], create(body, "--dry-run=server")["spec"]) == []
    with pytest.raises(CommandError, match=r'unknown field "spec\.dropped"'):
        create(objects["least"], "--dry-run=server", dropped=1)

    create(objects["least"], replicas=0)  # only an object that exists can be given a status
    status = objects["pipeline"]["status"]
    patch = json.dumps([{"op": "add", "path": "/status", "value": status}])
    flags = "--subresource=status", "--type=json", "--dry-run=server", "-o", "json"
    patched = json.loads(cluster.kubectl("patch", "weightcache/least", *flags, "-p", patch))
    assert losses(status, patched["status"]) == []
