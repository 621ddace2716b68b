"""Frames as bytes, with none of the product's framing, and a stand-in keeper that replays them."""

import fcntl
import os
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from weightcache.memory.libc import libc
from weightcache.protocol import messages as pb

_CREATE_FLAGS, _ADD_SEALS, _SEALS = 0b11, 1033, 0b1111  # by number, as conda's Pythons lack the names


def framed(message):
    body = message.SerializeToString()
    return struct.pack("!I", len(body)) + body


def decoded(frame):
    return pb.LeaseFrame.FromString(frame[4:])


def send(connection, frame, descriptors=()):
    connection.sendall(frame[socket.send_fds(connection, [frame], descriptors) :])


def receive(connection):
    """One frame, with its length, and its descriptors."""
    frame, descriptors = b"", []
    while missing := 4 + (int.from_bytes(frame[:4], "big") if len(frame) >= 4 else 0) - len(frame):
        data, more, _, _ = socket.recv_fds(connection, missing, 253)
        if not data:
            raise ConnectionResetError
        frame, descriptors = frame + data, descriptors + more
    return frame, descriptors


@contextmanager
def connected(folder):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(120)
        connection.connect(str(folder / "lease.sock"))
        yield connection


@contextmanager
def sealed(content):
    descriptor = libc.memfd_create(b"segment", _CREATE_FLAGS)
    try:
        os.write(descriptor, content)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEALS)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def listening(folder, attend):
    """Calls `attend` in a thread for each connection to the folder's lease socket."""
    connections, threads = [], []

    def run(connection):
        with suppress(OSError):
            attend(connection)

    def accept():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                threads.append(threading.Thread(target=run, args=connections[-1:], daemon=True))
                threads[-1].start()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "lease.sock"))
        listener.listen()
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield
        finally:
            hang_up(listener)
            acceptor.join()
            for connection, thread in zip(connections, threads, strict=True):
                hang_up(connection)
                thread.join()
                connection.close()
            (folder / "lease.sock").unlink()


def hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def replaying(folder, grant, segment):
    """A stand-in keeper, which answers any greeting with this frame."""

    def attend(connection):
        receive(connection)
        send(connection, grant, [descriptor])

    with sealed(segment) as descriptor, listening(folder, attend):
        yield
