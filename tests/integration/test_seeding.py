"""Tuning tables between keepers, with a stand-in for FlashInfer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.support.keys import keyed, pem
from tests.support.processes import Keeper, free_address
from tests.support.tuning import save_layers, stand_in, verdicts
from weightcache import UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_TABLE
from weightcache.protocol.tls import Identity
from weightcache.tuning.seeding import MAX_TABLE_BYTES, fetch

pytestmark = pytest.mark.xdist_group("one seeding keeper")
TOKENS = "--max-tokens", 2


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("peer"), free_address()
    file = save_layers(folder / "model.safetensors", (16, 8))
    flags = "--transport", "memfd", "--status-address", address, "--cache-dir", folder, *TOKENS
    with Keeper(file, folder / "s", *flags, env=stand_in(**keyed())) as keeper:
        tuning = keeper.ready().status().shards[0].tuning
        (table,) = folder.glob("tables/*/*")
        yield SimpleNamespace(file=file, address=address, table=table, environment=dict(tuning.environment))


@pytest.fixture
def _own_key(monkeypatch):
    monkeypatch.setenv("WEIGHTCACHE_TLS_PEM", pem())


@contextmanager
def stand_in_peer(content, owner="ours"):
    """Answers as no keeper would."""

    def answer(request, _):
        return pb.TableReply(environment=request.environment, content=content)

    handler = grpc.unary_unary_rpc_method_handler(
        answer, pb.TableRequest.FromString, pb.TableReply.SerializeToString
    )
    handlers = [grpc.method_handlers_generic_handler(GET_TABLE.service, {GET_TABLE.name: handler})]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    _, key, chain = Identity(pem(owner).encode()).parts
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, chain)]))
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def test_a_new_keeper_passes_over_bad_peers_and_profiles_nothing(serve, peer, cache_dir):
    dead = free_address()
    with stand_in_peer(b"not a table") as broken:
        env = stand_in(**keyed(), WEIGHTCACHE_SEED_FROM=f"{dead},{broken},{peer.address}")
        keeper = serve(peer.file, *TOKENS, env=env).ready()
    status = keeper.status()
    assert verdicts(status)["Autotuned"] == (True, "Seeded")
    assert (status.shards[0].tuning.entries, status.shards[0].tuning.profiled) == (2, 0)
    assert [path.read_bytes() for path in cache_dir.glob("tables/*/*")] == [peer.table.read_bytes()]
    log = keeper.stop().stdout
    assert f"Not seeding from {dead}: UNAVAILABLE" in log
    assert f"Not seeding from {broken}: JSONDecodeError" in log


@pytest.mark.parametrize(
    ("owner", "gpu", "why"),
    [
        ("another", "first", "CERTIFICATE_VERIFY_FAILED"),
        ("ours", "second", "gpu is first there and second here"),
    ],
)
def test_it_says_why_and_tunes_by_itself(serve, peer, owner, gpu, why):
    env = stand_in(**keyed(owner), STAND_IN_GPU=gpu)
    keeper = serve(peer.file, *TOKENS, "--seed-from", peer.address, env=env).ready()
    assert verdicts(keeper.status())["Autotuned"] == (True, "Tuned")
    assert why in keeper.stop().stdout


@pytest.mark.usefixtures("_own_key")
def test_only_a_table_that_a_shard_names_is_served(peer):
    assert fetch(peer.address, peer.environment, peer.table.stem) == peer.table.read_bytes()
    Path(peer.table.parent, f"{'0' * 32}.json").write_text("{}")
    for name in ("0" * 32, "../../model.safetensors", f"../{peer.table.parent.name}/{peer.table.stem}", ""):
        with pytest.raises(UnavailableError, match="NOT_FOUND"):
            fetch(peer.address, peer.environment, name)


def test_a_keeper_with_no_key_serves_no_table(serve, peer, monkeypatch):
    address = free_address()
    serve(peer.file, "--status-address", address).ready()
    with pytest.raises(UnavailableError, match="WEIGHTCACHE_TLS_PEM is not set"):
        fetch(address, peer.environment, peer.table.stem)
    monkeypatch.setenv("WEIGHTCACHE_TLS_PEM", pem())
    with pytest.raises(UnavailableError, match=r"UNAVAILABLE.*andshake"):
        fetch(address, peer.environment, peer.table.stem)


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (dict(content=b"{}", owner="another"), "CERTIFICATE_VERIFY_FAILED"),
        (dict(content=bytes(2 * MAX_TABLE_BYTES)), "RESOURCE_EXHAUSTED"),
    ],
    ids=["forged", "too large"],
)
@pytest.mark.usefixtures("_own_key")
def test_a_bad_reply_is_refused(reply, why):
    with stand_in_peer(**reply) as address, pytest.raises(UnavailableError, match=why):
        fetch(address, {"gpu": "first"}, "0" * 32)
