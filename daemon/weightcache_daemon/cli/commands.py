"""Gives a running keeper a command, over the socket on which it can tell who is asking."""

import contextlib
import os
import socket
from collections.abc import Iterator

from weightcache.lease import refused
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, MAX_LEASE_FRAME, FrameSocket
from weightcache.protocol.sockets import SocketDir
from weightcache.rpc import no_keeper


def command(folder: SocketDir, frame: pb.LeaseFrame) -> Iterator[pb.Outcome]:
    """A refusal is raised after the outcomes that came before it."""
    frame.version = LEASE_VERSION
    with contextlib.closing(
        FrameSocket(socket.socket(socket.AF_UNIX), pb.LeaseFrame, MAX_LEASE_FRAME)
    ) as frames:
        try:
            frames.socket.connect(os.fspath(folder.lease))
            frames.send(frame)
            while not (answer := frames.receive()[0]).done:
                if answer.HasField("refusal"):
                    raise refused(folder, answer.refusal)
                if answer.HasField("outcome"):
                    yield answer.outcome
        except OSError as error:
            raise no_keeper(folder.lease, error.strerror or str(error)) from None
