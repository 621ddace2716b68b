"""Today's keeper, on each release's inputs, caches and saved manifest, and with its loader's bytes."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import make_dataclass
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from tests.compatibility import wire
from tests.compatibility.losses import losses
from tests.support.keys import channel_to
from tests.support.processes import eventually, free_address
from tests.support.tuning import stand_in
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, GET_TABLE
from weightcache.protocol.sockets import SocketDir
from weightcache.tuning import caches
from weightcache_daemon.builder.resolve import recipe
from weightcache_daemon.builder.verify import is_intact
from weightcache_daemon.keeper.folder import saved_manifest
from weightcache_daemon.settings import Settings

pytestmark = pytest.mark.xdist_group("stored keeper")


@pytest.fixture(scope="module")
def keeper(release):
    with tempfile.TemporaryDirectory(prefix="wc") as work:
        address = free_address()
        with release.serve(Path(work), Path(work, "sockets"), "--status-address", address) as started:
            started.address, started.caches = address, Path(work, "caches")
            yield started.ready()


def granted(release, folder):
    with wire.connected(folder) as connection:
        wire.send(connection, release.bytes("wire/acquire.frame"))
        while True:
            frame, descriptors = wire.receive(connection)
            for descriptor in descriptors:
                os.close(descriptor)
            if not (answer := wire.decoded(frame)).HasField("waiting"):
                assert (answer.version, answer.WhichOneof("body"), len(descriptors)) == (1, "grant", 1)
                return answer.grant.published.manifest


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_inputs_get_the_same_fingerprint(release, keeper):
    stored = MessageToDict(release.manifest("model").fingerprint)
    for of_the_copy in ("files", "stamp"):  # inodes and times
        del stored["source"][of_the_copy]
    assert losses(stored, MessageToDict(granted(release, keeper.folder).fingerprint)) == []


def test_a_later_setting_changes_the_recipe_only_where_it_is_used():
    later = make_dataclass("Later", [("later", int, 0)], bases=(Settings,), frozen=True)
    given = dict(model="/model", engine="safetensors", transport="memfd")
    assert recipe(Settings(**given)) == recipe(later(**given)) != recipe(later(**given, later=1))


def test_the_stored_tables_are_used_and_left_as_they_are(release, keeper):
    tuning, stored = keeper.status().shards[0].tuning, release.manifest("model").preparation.tuning
    assert (tuning.verdict.reason, tuning.profiled) == ("Cached", 0)
    assert (tuning.tables, tuning.entries) == (stored.tables, stored.entries)
    assert files_in(keeper.caches / "tables") == files_in(release.path / "caches/tables")


def test_an_engine_hits_the_stored_tables_and_misses_them_once_they_move(
    release, engine, socket_dir, cache_dir
):
    shutil.copytree(release.path / "caches", cache_dir, dirs_exist_ok=True)
    user = engine("from weightcache.tuning.flashinfer import forget_tables, linear, watching", stand_in())
    hits = """
        forget_tables()
        cache.load_tuning()
        with watching() as seen:
            for count in (1, 2, 4):
                linear(torch.ones(count, 16).bfloat16(), cache.tensors["1.weight"], None)
        seen.hits
    """
    with wire.replaying(socket_dir, *map(release.bytes, ("wire/layers.grant.frame", "wire/layers.segment"))):
        user.run("cache = weightcache.attach()")
        assert user.run(hits) == 3
        (cache_dir / "tables").rename(cache_dir / "elsewhere")
        assert user.run(hits) == 0


def test_compilers_are_sent_to_the_same_folders(release, tmp_path):
    caches.point_at(caches.CacheDir(tmp_path))
    for variable, stored in release.json("compile-caches.json").items():
        assert os.environ[variable] == str(tmp_path / stored.replace("SOFTWARE", caches.software_key()))


def test_that_releases_request_for_a_table_is_answered_only_over_tls(release, keeper):
    request = pb.TableRequest.FromString(release.bytes("wire/table-request.bin"))
    stored = pb.TableReply.FromString(release.bytes("wire/table-reply.bin"))
    stored.DiscardUnknownFields()  # its checksum and proof, whose work TLS does
    with channel_to(keeper.address) as channel:
        assert GET_TABLE.on(channel)(request, timeout=60) == stored
    with (
        grpc.insecure_channel(keeper.address, CHANNEL_OPTIONS) as channel,
        pytest.raises(grpc.RpcError, match="UNAVAILABLE"),
    ):
        GET_TABLE.on(channel)(request, timeout=60)


def test_the_saved_manifest_is_read_and_vouches_only_for_its_bytes(release, socket_dir):
    shutil.copytree(release.path / "sockets", socket_dir, dirs_exist_ok=True)
    manifest = saved_manifest(SocketDir(socket_dir), "model", 0)
    segment = release.bytes("wire/layers.segment")
    with wire.sealed(segment) as same, wire.sealed(bytes([segment[0] ^ 1]) + segment[1:]) as other:
        assert is_intact(pb.ManifestReply(manifest=manifest), [same])
        assert not is_intact(pb.ManifestReply(manifest=manifest), [other])


def test_it_takes_the_weights_back_from_that_releases_engine(release, socket_dir, tmp_path):
    shutil.copytree(release.path / "sockets", socket_dir, dirs_exist_ok=True)
    with ExitStack() as stack:
        segment = stack.enter_context(wire.sealed(release.bytes("wire/layers.segment")))
        keeper = stack.enter_context(release.serve(tmp_path, socket_dir))

        def connect():
            with suppress(OSError):
                return stack.enter_context(wire.connected(socket_dir))

        lease = eventually(connect)
        wire.send(lease, release.bytes("wire/resume.frame"))
        assert wire.decoded(wire.receive(lease)[0]).recall
        wire.send(lease, release.bytes("wire/offer.frame"), [segment])
        assert granted(release, keeper.ready().folder).key == release.manifest("model").key
        assert keeper.command("verify").stdout == "model rank 0: all 4 tensors match a fresh load\n"
