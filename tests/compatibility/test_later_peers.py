"""A real loader, command line and operator against a real keeper, through a relay that adds unknowns."""

import asyncio
import json
import os
import select
import tempfile
from pathlib import Path

import pytest
from google.protobuf.unknown_fields import UnknownFieldSet
from safetensors.torch import load_file

import weightcache
from tests.compatibility import wire
from tests.compatibility.relay import Relay, unknown_frame
from tests.support import snapshots
from tests.support.models import same_tensors
from tests.support.processes import Keeper, eventually
from tests.support.tuning import save_layers
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.cli.main import main
from weightcache_daemon.cli.status_json import as_json
from weightcache_operator.controller import keepers
from weightcache_operator.controller.authority import Authority, new_key
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import Replica

pytestmark = pytest.mark.xdist_group("relayed keeper")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("model") / "model.safetensors", (16, 8), (8, 16))


@pytest.fixture(scope="module")
def keeper(file):
    with tempfile.TemporaryDirectory(prefix="wc") as folder:
        flags = "--transport=memfd", f"--cache-dir={folder}/caches"
        with Keeper(file, folder, *flags) as started:
            yield started.ready()


@pytest.fixture
def relay(keeper, socket_dir):
    with Relay(keeper.folder, socket_dir).running() as running:
        yield running
    eventually(lambda: keeper.status().leases == 0)


def hits(keeper):
    return sum(each.count for each in keeper.status().tallies if each.result == "hit")


def in_grants(change):
    return lambda frame: frame.HasField("grant") and change(frame.grant.published.manifest)


def test_unknown_fields_and_frames_change_nothing_in_either_direction(relay, keeper, file):
    before = hits(keeper)
    cache = weightcache.attach(relay.folder, wanted=weightcache.Wanted(model=str(file), engine="safetensors"))
    assert same_tensors(cache.tensors, load_file(file))
    assert all(map(cache.holds, cache.tensors.values()))
    for part in (cache.manifest, cache.manifest.tensors[0], cache.manifest.fingerprint.source):
        assert [each.field_number for each in UnknownFieldSet(part)] == [1000, 1001, 1002, 1003]
    eventually(lambda: hits(keeper) == before + 1)  # it came after a frame of an unknown kind
    assert keeper.status().leases == 1
    del cache
    eventually(lambda: keeper.status().leases == 0)


def test_a_copy_is_handed_off_and_the_descriptors_of_unknown_frames_are_closed(relay, keeper, file):
    reader, writer = os.pipe()
    relay.stray_descriptors = [writer]
    assert same_tensors(weightcache.attach(relay.folder, mode="copy").tensors, load_file(file))
    assert relay.seen[-2:] == ["hand_off", "released"]
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert select.select([pipe], [], [], 120)[0], "somebody still has the pipe's other end"


def test_unknown_traits_and_engine_data_are_passed_over(relay, file):
    def add(manifest):
        manifest.fingerprint.traits["later"] = manifest.engine_data["later"] = "not even JSON"

    relay.to_loader = in_grants(add)
    cache = weightcache.attach(relay.folder, wanted=weightcache.Wanted(model=str(file)))
    assert (cache.traits.engine, cache.manifest.engine_data["later"]) == ("safetensors", "not even JSON")


def test_an_unknown_stage_and_an_unknown_reason_reach_the_caller(relay):
    relay.to_loader = lambda frame: setattr(frame, "waiting", "Later")
    with pytest.raises(weightcache.UnavailableError, match="stage Later"):
        weightcache.attach(relay.folder, timeout=0)
    relay.to_loader = lambda frame: frame.refusal.CopyFrom(pb.Failure(reason="Later", message="it is so"))
    with pytest.raises(weightcache.UnavailableError, match="it is so") as raised:
        weightcache.attach(relay.folder)
    assert raised.value.reason == "Later"


@pytest.mark.parametrize(
    ("hook", "change", "message"),
    [
        (
            "to_keeper",
            lambda frame: setattr(frame, "version", 99),
            "lease version 99 and the keeper 1; use one release",
        ),
        (
            "to_loader",
            lambda frame: setattr(frame, "version", 99),
            "lease version 99 and this loader 1; use one release",
        ),
        ("to_keeper", lambda frame: frame.CopyFrom(unknown_frame()), "does not know this request; upgrade"),
        ("to_loader", in_grants(lambda at: setattr(at, "version", 99)), "manifest has version 99"),
        (
            "to_loader",
            in_grants(lambda at: setattr(at, "transport", "later")),
            "no transport 'later' for cpu",
        ),
        (
            "to_loader",
            in_grants(lambda at: setattr(at.tensors[0], "dtype", "float3")),
            "unknown dtype 'float3'",
        ),
    ],
    ids=["loader", "keeper", "request", "manifest", "transport", "dtype"],
)
def test_what_is_too_new_to_skip_is_a_clear_error(relay, keeper, hook, change, message):
    setattr(relay, hook, change)
    with pytest.raises(weightcache.ProtocolError, match=message):
        weightcache.attach(relay.folder)
    eventually(lambda: keeper.status().leases == 0)


def test_the_keeper_counts_no_result_that_it_does_not_know(relay, keeper):
    before = hits(keeper)
    with wire.connected(relay.folder) as lease:
        wire.send(lease, wire.framed(pb.LeaseFrame(version=1, resume=keeper.status().shards[0].key)))
        for result in ("later", "hit"):
            wire.send(lease, wire.framed(pb.LeaseFrame(version=1, tally=pb.Tally(result=result))))
        eventually(lambda: hits(keeper) == before + 1)
    assert "later" not in [each.result for each in keeper.status().tallies]


def in_later_words(status):
    status.stage, status.ready, status.shards[0].tier = "Later", False, "Disk"
    status.conditions.add(type="Later", status=True, reason="AsItIs")
    next(each for each in status.conditions if each.type == "Ready").CopyFrom(
        pb.Condition(type="Ready", reason="Later")
    )


def test_the_command_line_reads_a_later_keeper(relay, keeper, capsys):
    def run(*words):
        return main([*words, f"--socket-dir={relay.folder}"]), capsys.readouterr().out

    code, printed = run("status", "--json")
    assert (code, json.loads(printed)) == (0, as_json(keeper.status()))
    assert run("verify") == (0, "model rank 0: all 3 tensors match a fresh load\n")
    relay.to_caller = in_later_words
    code, printed = run("status")
    assert code == 1
    assert {"Stage: Later", "Later True AsItIs:"} <= {" ".join(line.split()) for line in printed.splitlines()}


def reported(folder, monkeypatch):
    """What the operator hears from the keeper there, and the status that it makes of that."""

    async def follow():
        followers = keepers.Keepers(Authority(new_key()), lambda key: None)
        endpoints = {"uid": keepers.Endpoint("ip", None)}
        try:
            async with asyncio.timeout(120):
                while not (heard := (await followers.follow("key", endpoints, set()))["uid"]).status:
                    await asyncio.sleep(0.05)
            return heard
        finally:
            await asyncio.gather(*followers.drop_all(), return_exceptions=True)

    monkeypatch.setattr(keepers, "status_address", lambda ip: SocketDir(Path(folder)).grpc_target)
    heard, owner = asyncio.run(follow()), snapshots.cache()
    replica = Replica(snapshots.replica(owner).body, heard)
    return heard, decide_status(snapshots.snapshot(owner, [replica]), owner, None)


def test_the_operator_reads_a_later_keeper(relay, keeper, monkeypatch):
    heard, status = reported(relay.folder, monkeypatch)
    assert (status.ready, relay.seen[0]) == ("1/1", "WatchStatus")
    # What it hears is the same too, so a later field that changes often starts no reconcile.
    assert (heard, status) == reported(keeper.folder, monkeypatch)

    relay.to_caller = in_later_words
    _, status = reported(relay.folder, monkeypatch)
    (replica,), ready = (
        status.replica_statuses,
        next(each for each in status.conditions if each.type == "Ready"),
    )
    assert (replica.stage, replica.components[0].tier) == ("Later", "Disk")
    assert (ready.status, ready.reason) == ("False", "Later")
