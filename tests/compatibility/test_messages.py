"""Each release's messages still mean what they did."""

import base64
import json
import socket

from tests.compatibility.losses import losses
from tests.compatibility.samples import plain
from tests.compatibility.stored import RETIRED
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket
from weightcache_daemon.status_json import as_json


def stored_messages(release):
    records = map(json.loads, release.lines("wire/messages.jsonl"))
    kept = (each for each in records if not RETIRED.search(each["name"]))
    return {each["name"]: (base64.b64decode(each["bytes"]), each["values"]) for each in kept}


def read(name, content):
    kind = getattr(pb, name.partition(".")[0])
    if kind is not pb.LeaseFrame:
        return kind.FromString(content)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(content)
        theirs.shutdown(socket.SHUT_WR)
        return FrameSocket(ours, kind, MAX_LEASE_FRAME).receive()[0]


def test_every_message_and_frame_decodes_to_its_values(release):
    stored = stored_messages(release)
    assert {"Manifest", "Status", "LeaseFrame.grant", "HealthCheckResponse"} <= stored.keys()
    decoded = {name: plain(read(name, content)) for name, (content, _) in stored.items()}
    assert decoded == {name: values for name, (_, values) in stored.items()}


def test_a_renumbered_field_would_show(release):
    content, values = stored_messages(release)["Segment"]
    assert content[0] == 1 << 3
    renumbered = bytes([15 << 3]) + content[1:]
    assert losses(values, plain(read("Segment", renumbered))) == [".size is gone"]


def test_a_real_keepers_status_is_shown(release):
    shown = as_json(pb.Status.FromString(release.bytes("wire/status.bin")))
    tuning = {"entries": 7, "profiled": 7, "token_counts": [1, 2, 4]}
    shard = {"component": "model", "tensors": 4, "tier": "Host", "tuning": tuning}
    expected = {"ready": True, "engine": "safetensors", "resident_bytes": 2048, "shards": [shard]}
    assert losses(expected, shown) == []
