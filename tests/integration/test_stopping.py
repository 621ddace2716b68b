"""What keeps a keeper up after it has stopped serving: holds and --linger."""

import os
import signal
import socket
from contextlib import ExitStack, suppress

import grpc
import pytest

import weightcache
from tests.support.keys import channel_to, keyed
from tests.support.processes import assert_one_line_failure, eventually, free_address, http_get
from tests.support.transports import IPC, descriptor_transports
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_STATUS, HOLD
from weightcache.protocol.status import condition


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def hold(address):
    with ExitStack() as stack:

        def start():
            channel = stack.enter_context(channel_to(address))
            call = HOLD.on(channel)(pb.HoldRequest())
            assert next(call) == pb.HoldReply()
            return call

        yield start


def failure_at(address):
    """The Ready condition, from a new connection, once the keeper has failed."""

    def failed():
        with suppress(grpc.RpcError), channel_to(address) as channel:
            status = GET_STATUS.on(channel)(pb.StatusRequest(), timeout=60)
            return status.stage == "Failed" and condition(status, "Ready")

    return eventually(failed)


def assert_stays(keeper, stage):
    """For longer than a keeper takes to exit, as a new process must start to ask."""
    eventually(lambda: keeper.status().stage == stage)
    for _ in range(3):
        assert f"Stage:     {stage}" in keeper.command("status").stdout


class TestHold:
    @pytest.fixture
    def start(self, serve, assorted_file, address):
        def start(drain=600):
            return serve(
                assorted_file, "--status-address", address, "--drain-timeout", drain, env=keyed()
            ).ready()

        return start

    def test_a_drain_waits_for_the_last_one_which_is_no_lease(self, start, hold):
        keeper, first = start(), hold()
        assert keeper.status().leases == keeper.status().shards[0].leases == 0
        keeper.process.terminate()
        assert_stays(keeper, "Draining")
        second = hold()
        first.cancel()
        assert_stays(keeper, "Draining")
        second.cancel()
        assert keeper.finished().returncode == 0

    def test_it_ends_with_its_process(self, start, engine, address):
        keeper = start()
        holder = engine(
            "import grpc; from weightcache.protocol import messages as pb, services, tls", keyed()
        )
        holder.run(f"""
            own = grpc.ssl_channel_credentials(*tls.Identity.own().parts)
            channel = grpc.secure_channel({address!r}, own, services.CHANNEL_OPTIONS + tls.TLS_OPTIONS)
            call = services.HOLD.on(channel)(pb.HoldRequest())
            reply = next(call)
        """)
        keeper.process.terminate()
        assert_stays(keeper, "Draining")
        holder.kill()
        assert keeper.finished().returncode == 0

    @pytest.mark.parametrize("drain", [0.5, 600])
    def test_the_timeout_or_a_second_signal_ends_the_wait(self, start, hold, drain):
        keeper, call = start(drain), hold()
        if drain == 600:
            keeper.process.terminate()
            eventually(lambda: keeper.status().stage == "Draining")
        done = keeper.stop()
        assert (done.returncode, done.stderr) == (0, "")
        with pytest.raises(grpc.RpcError):
            next(call)


class TestLinger:
    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_a_missing_model_is_told_until_a_signal(self, serve, tmp_path, address, number):
        web = free_address()
        flags = ["--linger", 600, "--status-address", address, "--http-address", web]
        keeper = serve(tmp_path / "nothing", *flags, env=keyed())
        assert_stays(keeper, "Failed")
        assert failure_at(address).reason == "ModelNotFound"
        code, body = http_get(web, "/health")
        assert (code, "ModelNotFound" in body) == (503, True)
        assert keeper.children() == []
        with pytest.raises(weightcache.UnavailableError, match="no keeper answers"):
            weightcache.attach(keeper.folder, timeout=0)
        assert_one_line_failure(keeper.stop(number), "ModelNotFound", "nothing")

    def test_it_ends_by_itself(self, serve, tmp_path):
        done = serve(tmp_path / "nothing", "--linger", 0.5).finished()
        assert_one_line_failure(done, "ModelNotFound", "nothing")
        assert done.stdout.startswith("Failed, and exiting in 0.5 s: ModelNotFound: ")

    @pytest.mark.parametrize(
        ("flags", "text"),
        [
            (["--dtype", "int3"], "--dtype takes one of"),
            (["--cache-dir", "/dev/null/x"], "as the cache folder"),
            (["--socket-dir", "/dev/null/x"], "as the socket folder"),
            (["--http-address", "{taken}"], "cannot listen on"),
        ],
    )
    def test_failures_before_any_load_are_told(self, serve, assorted_file, address, flags, text):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            flags = [each.format(taken=f"127.0.0.1:{taken.getsockname()[1]}") for each in flags]
            keeper = serve(assorted_file, "--linger", 600, "--status-address", address, *flags, env=keyed())
            assert text in failure_at(address).message
        assert_one_line_failure(keeper.stop(), "InvalidSettings", text)

    def test_with_nowhere_to_answer_it_exits(self, serve, assorted_file):
        done = serve(assorted_file, "--linger", 600, "--socket-dir", "/dev/null/x").finished()
        assert_one_line_failure(done, "InvalidSettings", "as the socket folder")

    @descriptor_transports
    def test_it_lets_go_of_weights_that_its_successor_can_still_take_back(
        self, serve, assorted_file, tmp_path, transport
    ):
        first = serve(assorted_file, transport=transport).ready()
        survivor = weightcache.attach(first.folder)
        first.stop(signal.SIGKILL)
        flags = ["--linger", 600, "--component", f"draft={tmp_path / 'nothing'}"]
        failed = serve(assorted_file, *flags, transport=transport)
        assert_stays(failed, "Failed")
        status = failed.status()
        assert "Verifying" in [each.stage for each in status.stage_times]
        assert (len(status.shards), status.leases, failed.segments(), failed.children()) == (0, 0, 0, [])
        failed.stop()
        assert (
            serve(assorted_file, transport=transport).ready().status().shards[0].key == survivor.manifest.key
        )

    @pytest.mark.parametrize("transport", [IPC])
    def test_a_dead_exporter_takes_the_others_and_the_leases_with_it(self, serve, assorted_file, transport):
        flags = ["--linger", 600, "--component", f"draft={assorted_file}"]
        keeper, lost = serve(assorted_file, *flags, transport=transport).ready(), []
        cache = weightcache.attach(keeper.folder, on_loss=lambda: lost.append(True))
        os.kill(keeper.children()[0], signal.SIGKILL)
        eventually(lambda: lost and not keeper.children())
        del cache
        assert_stays(keeper, "Failed")
        assert_one_line_failure(keeper.stop(), "BuilderFailed", "killed")
