"""Who gets an answer over TCP, from a real keeper that has a key from the operator."""

import asyncio
import json
from types import SimpleNamespace

import grpc
import pytest

from tests.support.keys import channel_to, pem
from tests.support.processes import Keeper, assert_one_line_failure, free_address, http_get
from weightcache.protocol import services
from weightcache.protocol.tls import Identity
from weightcache.tasks import cancel, within
from weightcache_daemon.keeper.builds import rounds
from weightcache_daemon.keeper.servers.services import status_server
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import NodePlace
from weightcache_operator.controller import keepers
from weightcache_operator.controller.authority import Authority, new_key

pytestmark = pytest.mark.xdist_group("one keeper with a key")
AUTHORITY = Authority(new_key())
PRIVATE = (services.GET_STATUS, services.WATCH_STATUS, services.HOLD, services.GET_TABLE, services.MEET)


@pytest.fixture(scope="module")
def keeper(assorted_file, tmp_path_factory):
    at = SimpleNamespace(status=free_address(), health=free_address(), http=free_address())
    flags = [f"--{name}-address={address}" for name, address in vars(at).items()]
    env = {"WEIGHTCACHE_TLS_PEM": AUTHORITY.issue("ours").pem.decode()}
    with Keeper(assorted_file, tmp_path_factory.mktemp("s"), "--transport=memfd", *flags, env=env) as started:
        started.ready()
        yield at


def codes(channel, methods=PRIVATE):
    def code(method):
        try:
            reply = method.on(channel)(method.request(), timeout=60)
            if method.streams:
                next(reply)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with channel:
        return [code(method) for method in methods]


def plain(address):
    return grpc.insecure_channel(address, services.CHANNEL_OPTIONS)


def test_another_certificate_of_the_same_cache_gets_every_answer_but_a_manifest(keeper):
    found = codes(channel_to(keeper.status, AUTHORITY.issue("ours").parts))
    assert found == ["OK", "OK", "OK", "NOT_FOUND", "OK"]
    others = [services.CHECK_HEALTH, services.GET_MANIFEST]
    assert codes(channel_to(keeper.status, AUTHORITY.issue("ours").parts), others) == ["OK", "UNIMPLEMENTED"]


@pytest.mark.parametrize(
    "own",
    [
        lambda: (None, None),
        lambda: AUTHORITY.issue("another cache").parts[1:],
        lambda: Authority(new_key()).issue("ours").parts[1:],
        lambda: Identity(pem().encode()).parts[1:],
    ],
    ids=["none", "another cache's", "another operator's", "self-signed"],
)
def test_a_caller_that_trusts_the_keeper_still_needs_the_caches_certificate(keeper, own):
    trusted = AUTHORITY.issue("ours").pem
    assert set(codes(channel_to(keeper.status, (trusted, *own())))) == {"UNAVAILABLE"}


def test_a_caller_with_no_key_gets_health_and_metrics_alone(keeper, assorted_file):
    assert set(codes(plain(keeper.status))) == {"UNAVAILABLE"}
    assert set(codes(plain(keeper.health))) == {"UNIMPLEMENTED"}
    assert codes(plain(keeper.health), [services.CHECK_HEALTH, services.WATCH_HEALTH]) == ["OK", "OK"]
    (code, health), (_, metrics) = (http_get(keeper.http, path) for path in ("/health", "/metrics"))
    assert (code, list(json.loads(health))) == (200, ["ready", "stage", "stage_seconds", "conditions"])
    assert {"type": "Ready", "status": True, "reason": "Ready"} in json.loads(health)["conditions"]
    assert "weightcache_ready 1.0" in metrics
    assert assorted_file.name not in health + metrics


def test_a_keeper_with_no_key_serves_health_alone(serve, assorted_file):
    serve(assorted_file, "--status-address", address := free_address()).ready()
    assert set(codes(plain(address))) == {"UNIMPLEMENTED"}
    assert codes(plain(address), [services.CHECK_HEALTH]) == ["OK"]


def heard(address, keyed_for, monkeypatch):
    """The status that the controller gets at its first try."""

    async def follow():
        followers = keepers.Keepers(AUTHORITY, lambda key: None)
        try:
            return (await followers.follow("key", {"uid": keepers.Endpoint("ip", keyed_for)}, set()))["uid"]
        finally:
            await asyncio.gather(*followers.drop_all(), return_exceptions=True)

    monkeypatch.setattr(keepers, "status_address", lambda ip: address)
    monkeypatch.setattr(keepers, "_FIRST_ANSWER_SECONDS", 60)
    return asyncio.run(follow()).status


def test_the_controller_believes_only_a_keeper_of_the_pods_own_cache(keeper, monkeypatch):
    assert heard(keeper.status, "ours", monkeypatch).ready
    assert heard(keeper.status, "x" * 237, monkeypatch) is None


def test_the_controller_calls_without_tls_only_a_pod_that_was_made_with_no_key(
    serve, assorted_file, monkeypatch
):
    """The Unix socket serves status in the clear, as release 0.1.0 did over TCP."""
    address = f"unix:{serve(assorted_file).ready().folder}/keeper.sock"
    assert heard(address, None, monkeypatch).ready
    assert heard(address, "ours", monkeypatch) is None


def test_a_node_joins_only_with_the_leaders_key_and_says_why_it_cannot(monkeypatch, caplog):
    async def until(check):
        while not check():
            await asyncio.sleep(0.05)

    async def meet():
        address, leader, led = free_address(), rounds.LeaderNode(2), rounds.Round("model")
        server = status_server(State(["model"]), address, {services.MEET: leader.meet}, Identity.own())
        await server.start()

        def follow():
            node = rounds.FollowerNode(NodePlace(2, 1, address))
            return asyncio.create_task(node.attend(rounds.Round("model")))

        tasks = [asyncio.create_task(leader.attend(led))]
        try:
            monkeypatch.setenv("WEIGHTCACHE_TLS_PEM", pem("another"))
            tasks.append(follow())
            await until(lambda: "Cannot reach the leader" in caplog.text)
            assert not led.started.is_set()
            monkeypatch.setenv("WEIGHTCACHE_TLS_PEM", pem())
            tasks.append(follow())
            await led.started.wait()
        finally:
            await cancel(*tasks)
            await server.stop(None)

    caplog.set_level("INFO")
    monkeypatch.setenv("WEIGHTCACHE_TLS_PEM", pem())
    monkeypatch.setattr(rounds, "_SILENT_SECONDS", 4)
    asyncio.run(within(meet(), 120))
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


def test_a_keeper_that_spans_nodes_needs_a_key(serve, tmp_path):
    flags = "--engine=vllm", "--engine-arg=-tp=2", "--nodes=2", "--node-rank=1", f"--leader={free_address()}"
    assert_one_line_failure(serve(tmp_path, *flags).finished(), "InvalidSettings", "set WEIGHTCACHE_TLS_PEM")


def test_a_bad_key_is_named_and_not_shown(serve, assorted_file):
    def failure(text):
        env = {"WEIGHTCACHE_TLS_PEM": text}
        done = serve(assorted_file, "--status-address", free_address(), env=env).finished()
        assert done.returncode == 1
        assert max(text.splitlines(), key=len) not in done.stdout + done.stderr
        return done.stderr.splitlines()[-1]

    assert "must hold a private key and a certificate" in failure("an old token")
    start = "-----BEGIN CERTIFICATE"
    mismatched = pem().partition(start)[0] + start + pem("another").partition(start)[2]
    assert "WEIGHTCACHE_TLS_PEM fits its first certificate" in failure(mismatched)
