"""Length-prefixed protobuf frames, with descriptors, over a Unix stream socket."""

import os
import socket
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError, Message

FrameT = TypeVar("FrameT", bound=Message)

LEASE_VERSION = 1
MAX_LEASE_FRAME = 1 << 16
MAX_MANIFEST_FRAME = 1 << 30  # a manifest grows with its tensor count
RANK_NEEDED = "RankNeeded"  # the reason for a refusal that a rank or a device would mend
MAX_DESCRIPTORS = 253  # the kernel's limit for one message
_LENGTH = struct.Struct("!I")


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class FrameSocket(Generic[FrameT]):
    """Receives frames of one kind. Raises ConnectionError when the peer has gone or makes no sense."""

    def __init__(self, connection: socket.socket, kind: type[FrameT], max_bytes: int) -> None:
        self.socket = connection
        self._kind = kind
        self._max_bytes = max_bytes
        self._partial = bytearray()
        self._descriptors = array("i")

    def send(self, frame: Message, descriptors: Sequence[int] = ()) -> None:
        if rest := self.begin(frame, descriptors):
            self.socket.sendall(rest, socket.MSG_NOSIGNAL)

    def begin(self, frame: Message, descriptors: Sequence[int]) -> bytes:
        """Send what fits, and return the rest."""
        body = frame.SerializeToString()
        data = _LENGTH.pack(len(body)) + body
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        return data[self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]

    def receive(self) -> tuple[FrameT, tuple[int, ...]]:
        """The next frame, and descriptors that the caller must close.

        After a timeout or BlockingIOError, another call carries on with the same frame.
        """
        self._read_to(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(self._partial)
        if length > self._max_bytes:
            raise ConnectionError(f"a frame of {length} bytes is over the limit of {self._max_bytes}")
        self._read_to(_LENGTH.size + length)
        try:
            frame = self._kind.FromString(bytes(memoryview(self._partial)[_LENGTH.size :]))
        except DecodeError as error:
            raise ConnectionError(f"a frame is not a {self._kind.__name__}") from error
        self._partial.clear()
        return frame, self._take_descriptors()

    def close(self) -> None:
        close_all(self._take_descriptors())
        self.socket.close()

    def _take_descriptors(self) -> tuple[int, ...]:
        taken, self._descriptors = self._descriptors, array("i")
        return tuple(taken)

    def _read_to(self, size: int) -> None:
        room = socket.CMSG_SPACE(MAX_DESCRIPTORS * self._descriptors.itemsize)
        while (missing := size - len(self._partial)) > 0:
            data, rights, flags, _ = self.socket.recvmsg(missing, room, socket.MSG_CMSG_CLOEXEC)
            for _, _, packed in rights:
                self._descriptors.frombytes(packed)
            if flags & socket.MSG_CTRUNC or len(self._descriptors) > MAX_DESCRIPTORS:
                raise ConnectionError("too many open descriptors; raise the limit (ulimit -n)")
            if not data:
                raise ConnectionResetError("the connection closed")
            self._partial += data
