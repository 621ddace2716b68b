"""Gives a running keeper a command, over the socket on which it can tell who is asking."""

import contextlib
from collections.abc import Iterator

from weightcache.client.lease import greet, refused
from weightcache.client.rpc import no_keeper
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir


def command(folder: SocketDir, frame: pb.LeaseFrame) -> Iterator[pb.Outcome]:
    """A refusal is raised after the outcomes that came before it."""
    try:
        with contextlib.closing(greet(folder, frame)) as frames:
            while not (answer := frames.receive()[0]).done:
                if answer.HasField("refusal"):
                    raise refused(folder, answer.refusal)
                if answer.HasField("outcome"):
                    yield answer.outcome
    except OSError as error:
        raise no_keeper(folder.lease, error.strerror or str(error)) from None
