"""Who is at the other end of a Unix socket, as the kernel has it, and whether they may be."""

from __future__ import annotations

import os
import socket
import struct
from array import array
from dataclasses import dataclass

from weightcache.errors import UnavailableError

_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59
_MAX_OPTION_BYTES = 1024  # Python's limit, which is 256 groups


@dataclass(frozen=True)
class Peer:
    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, connection: socket.socket) -> Peer:
        packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, uid, gid = _CREDENTIALS.unpack(packed)
        try:
            others = array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES))
        except OSError:
            others = array("I")
        return cls(uid, frozenset([gid, *others]))

    def check_is_owner(self) -> None:
        if self.uid not in (0, os.geteuid()):
            raise UnavailableError(
                f"uid {self.uid} may not command it; run this as uid {os.geteuid()} or root",
                reason="Forbidden",
            )


@dataclass(frozen=True)
class AllowedUsers:
    """Who may attach, beside the keeper's own user."""

    uids: frozenset[int] = frozenset()
    groups: frozenset[int] = frozenset()
    anyone: bool = False

    @property
    def is_private(self) -> bool:
        return not (self.uids or self.groups or self.anyone)

    def check(self, peer: Peer) -> None:
        if not (self.anyone or peer.uid in {os.geteuid(), *self.uids} or peer.groups & self.groups):
            raise UnavailableError(
                f"uid {peer.uid} may not attach; start it with --allow-uid {peer.uid} or --allow-group",
                reason="Forbidden",
            )
