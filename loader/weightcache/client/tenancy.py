"""Tells the other engines on a keeper's GPUs what this one does with their memory, and hears the same."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence

from weightcache.client.lease import greet
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, FrameSocket
from weightcache.protocol.sockets import SocketDir

_RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 10.0


class Tenancy:
    """It lasts through the keeper's restarts, and until this process and its forks have ended."""

    def __init__(self, folder: SocketDir) -> None:
        self._folder, self._own = folder, pb.Tenant(since_ns=time.time_ns())
        self._frames: FrameSocket[pb.LeaseFrame] | None = None
        self._lock, self._has_heard, self._has_left = threading.Lock(), threading.Event(), False
        # As the keeper last told them.
        self.others: list[pb.Tenant] = []
        self.on_change: Callable[[], object] = lambda: None
        threading.Thread(target=self._follow, name="weightcache-tenancy", daemon=True).start()
        self._has_heard.wait(_ANSWER_SECONDS)

    @property
    def earlier(self) -> list[pb.Tenant]:
        return [each for each in self.others if each.since_ns < self._own.since_ns]

    @property
    def has_room(self) -> bool:
        """A GPU takes two engines, once the first has made room for the second."""
        return [self._own.since_ns in each.made_room_for for each in self.earlier] in ([], [True])

    def announce(
        self, can_lend: bool, headroom_bytes: int, made_room_for: Sequence[pb.Tenant], held_bytes: int = 0
    ) -> None:
        state = pb.Tenant(since_ns=self._own.since_ns, can_lend=can_lend)
        state.headroom_bytes, state.held_bytes = headroom_bytes, held_bytes
        state.made_room_for.extend(each.since_ns for each in made_room_for)
        with self._lock, contextlib.suppress(OSError):
            is_news, self._own = state != self._own, state
            if is_news and self._frames:
                self._frames.send(pb.LeaseFrame(version=LEASE_VERSION, tenant=state))

    def leave(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._has_left, self.others = True, []
            if self._frames:
                self._frames.socket.shutdown(socket.SHUT_RDWR)

    def _follow(self) -> None:
        while not self._has_left:
            with contextlib.suppress(OSError):
                self._listen()
            self._has_heard.set()
            time.sleep(_RETRY_SECONDS)

    def _listen(self) -> None:
        with self._lock:
            frames = self._frames = greet(self._folder, pb.LeaseFrame(tenant=self._own))
        try:
            while not self._has_left:
                frame, _ = frames.receive()
                if frame.HasField("refusal"):  # a keeper of an earlier release
                    self.leave()
                elif frame.HasField("others"):
                    self.others = list(frame.others.tenants)
                    self._has_heard.set()
                    self.on_change()
        finally:
            with self._lock:
                self._frames = None
                frames.close()
