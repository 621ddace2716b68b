"""Tuning tables between keepers, with a stand-in for FlashInfer."""

import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.support.processes import Keeper, free_address
from tests.support.tuning import save_layers, stand_in, verdicts
from weightcache import UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_TABLE
from weightcache.tuning.seeding import MAX_TABLE_BYTES, fetch, reply_proof

pytestmark = pytest.mark.xdist_group("one seeding keeper")
TOKEN = b"shared"
TOKENS = "--max-tokens", 2


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("peer"), free_address()
    file = save_layers(folder / "model.safetensors", (16, 8))
    flags = "--transport", "memfd", "--status-address", address, "--cache-dir", folder, *TOKENS
    with (
        tempfile.TemporaryDirectory(prefix="wc") as sockets,
        Keeper(file, sockets, *flags, env=stand_in(WEIGHTCACHE_SEED_TOKEN="shared\n")) as keeper,
    ):
        tuning = keeper.ready().status().shards[0].tuning
        (table,) = folder.glob("tables/*/*")
        yield SimpleNamespace(file=file, address=address, table=table, environment=dict(tuning.environment))


@contextmanager
def stand_in_peer(content, checksum=None, token=TOKEN):
    """Answers as no keeper would."""

    def answer(request, _):
        digest = checksum or hashlib.sha256(content).digest()
        reply = pb.TableReply(environment=request.environment, content=content, checksum=digest)
        reply.proof = reply_proof(token, request, reply)
        return reply

    handler = grpc.unary_unary_rpc_method_handler(
        answer, pb.TableRequest.FromString, pb.TableReply.SerializeToString
    )
    handlers = [grpc.method_handlers_generic_handler(GET_TABLE.service, {GET_TABLE.name: handler})]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def test_a_new_keeper_passes_over_bad_peers_and_profiles_nothing(serve, peer, cache_dir):
    dead = free_address()
    with stand_in_peer(b"not a table") as broken:
        env = stand_in(
            WEIGHTCACHE_SEED_TOKEN="shared", WEIGHTCACHE_SEED_FROM=f"{dead},{broken},{peer.address}"
        )
        keeper = serve(peer.file, *TOKENS, env=env).ready()
    status = keeper.status()
    assert verdicts(status)["Autotuned"] == (True, "Seeded")
    assert (status.shards[0].tuning.entries, status.shards[0].tuning.profiled) == (2, 0)
    assert [path.read_bytes() for path in cache_dir.glob("tables/*/*")] == [peer.table.read_bytes()]
    log = keeper.stop().stdout
    assert f"Not seeding from {dead}: UNAVAILABLE" in log
    assert f"Not seeding from {broken}: JSONDecodeError" in log


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"WEIGHTCACHE_SEED_TOKEN": "wrong"}, "UNAUTHENTICATED: its seed token is another"),
        (
            {"WEIGHTCACHE_SEED_TOKEN": "shared", "STAND_IN_GPU": "second"},
            "gpu is first there and second here",
        ),
    ],
)
def test_it_says_why_and_tunes_by_itself(serve, peer, env, why):
    keeper = serve(peer.file, *TOKENS, "--seed-from", peer.address, env=stand_in(**env)).ready()
    assert verdicts(keeper.status())["Autotuned"] == (True, "Tuned")
    assert why in keeper.stop().stdout


def test_only_a_table_that_a_shard_names_is_served(peer):
    assert fetch(peer.address, TOKEN, peer.environment, peer.table.stem) == peer.table.read_bytes()
    Path(peer.table.parent, f"{'0' * 32}.json").write_text("{}")
    for name in ("0" * 32, "../../model.safetensors", f"../{peer.table.parent.name}/{peer.table.stem}", ""):
        with pytest.raises(UnavailableError, match="NOT_FOUND"):
            fetch(peer.address, TOKEN, peer.environment, name)


def test_a_keeper_with_no_token_serves_no_table(serve, peer):
    address = free_address()
    serve(peer.file, "--status-address", address).ready()
    with pytest.raises(UnavailableError, match="UNAUTHENTICATED: it has no seed token"):
        fetch(address, TOKEN, peer.environment, peer.table.stem)


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (dict(content=b"{}", checksum=b"other"), "does not match its checksum"),
        (dict(content=b"{}", token=b"guess"), "does not prove that it has the token"),
        (dict(content=bytes(2 * MAX_TABLE_BYTES)), "RESOURCE_EXHAUSTED"),
    ],
    ids=["damaged", "forged", "too large"],
)
def test_a_bad_reply_is_refused(reply, why):
    with stand_in_peer(**reply) as address, pytest.raises(UnavailableError, match=why):
        fetch(address, TOKEN, {"gpu": "first"}, "0" * 32)
