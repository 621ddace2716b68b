"""What engines on one GPU hear of each other, through a real keeper."""

from contextlib import ExitStack

import pytest

from tests.compatibility import wire
from tests.support.processes import eventually
from weightcache.client.tenancy import Tenancy
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir


@pytest.fixture
def arrive(socket_dir):
    def arrive():
        stack.callback((tenancy := Tenancy(SocketDir(socket_dir))).leave)
        return tenancy

    with ExitStack() as stack:
        yield arrive


def test_a_second_engine_waits_for_the_first_and_a_third_for_one_of_them_to_go(serve, assorted_file, arrive):
    keeper = serve(assorted_file).ready()
    first, second = arrive(), arrive()
    assert (first.has_room, second.has_room, keeper.status().has_lender) == (True, False, False)
    first.announce(True, 7, eventually(lambda: first.others))
    eventually(lambda: second.has_room)
    assert ([each.headroom_bytes for each in second.others], keeper.status().has_lender) == ([7], True)

    third = arrive()
    for each in (first, second):
        eventually(lambda at=each: len(at.others) == 2)
        each.announce(True, 1, each.others)
    eventually(lambda: [each.headroom_bytes for each in third.others] == [1, 1])
    assert not third.has_room
    first.leave()
    eventually(lambda: third.has_room)


def test_no_engine_hears_that_it_is_alone_because_the_keeper_has_restarted(serve, assorted_file, arrive):
    keeper = serve(assorted_file).ready()
    first, second, heard = arrive(), arrive(), []
    second.announce(True, 7, [])
    eventually(lambda: [each.headroom_bytes for each in first.others] == [7])
    first.on_change = lambda: heard.append([each.headroom_bytes for each in first.others])
    keeper.process.kill()
    keeper.finished()
    assert serve(assorted_file).ready().status().has_lender
    eventually(lambda: heard)
    assert all(each == [7] for each in heard)


def test_with_a_keeper_that_does_not_know_tenants_an_engine_starts_as_if_alone(socket_dir, arrive):
    refusal = pb.LeaseFrame(version=1, refusal=pb.Failure(reason="ProtocolError", message="unknown request"))
    with wire.replaying(socket_dir, wire.framed(refusal), b"0"):
        assert arrive().has_room
