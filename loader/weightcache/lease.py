"""The engine's side of a lease: a connection that stays open for as long as it maps a shard."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
import threading
import time
import weakref

from weightcache.errors import CacheMissError, ProtocolError, UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import LEASE_VERSION, MAX_LEASE_FRAME, FrameSocket, close_all
from weightcache.protocol.sockets import SocketDir
from weightcache.rpc import no_keeper

log = logging.getLogger("weightcache")

_APPEAR_SECONDS = 3.0  # how long a missing keeper is waited for when the caller gives no timeout
_ANSWER_SECONDS = 5.0  # a live keeper answers at once, if only to say "wait"
_RETRY_SECONDS = 0.1
_REFUSALS = {kind.reason: kind for kind in (CacheMissError, ProtocolError)}


class Lease:
    """Closes once nothing refers to it. Every mapping does, so it lasts as long as any tensor."""

    def __init__(self, folder: SocketDir, wanted: pb.ShardKey, timeout: float | None) -> None:
        link = _Link(folder)
        try:
            self.key = link.acquire(wanted, timeout)
        except BaseException:
            link.discard()
            raise
        self.descriptors = link.descriptors
        self.close = weakref.finalize(self, link.hang_up)
        self.close.atexit = False


class _Link:
    """The connection and its thread. Apart from Lease, so that the thread does not keep that alive."""

    def __init__(self, folder: SocketDir) -> None:
        # Kept open so that the memory can be handed to a keeper that has lost it.
        self.descriptors: tuple[int, ...] = ()
        self._folder = folder
        self._key: pb.ShardKey | None = None
        self._frames: FrameSocket[pb.LeaseFrame] | None = None
        self._closing = False
        _links.add(self)

    def acquire(self, wanted: pb.ShardKey, timeout: float | None) -> pb.ShardKey:
        start = time.monotonic()
        appear_by = start + (_APPEAR_SECONDS if timeout is None else timeout)
        ready_by = math.inf if timeout is None else start + timeout
        while self._key is None:
            try:
                self._key = self._await_grant(self._connect(pb.LeaseFrame(acquire=wanted)), ready_by)
            except OSError as error:
                if time.monotonic() >= appear_by:
                    raise no_keeper(self._folder.lease, error.strerror or str(error)) from None
                time.sleep(_RETRY_SECONDS)
        self._start_thread()
        return self._key

    def hang_up(self) -> None:
        """Wake the thread, which cleans up. Takes no lock, as the garbage collector calls it."""
        self._closing = True
        if frames := self._frames:
            with contextlib.suppress(OSError):
                frames.socket.shutdown(socket.SHUT_RDWR)

    def discard(self) -> None:
        _links.discard(self)
        self._disconnect()
        descriptors, self.descriptors = self.descriptors, ()
        close_all(descriptors)

    def after_fork(self) -> None:
        """Swap the parent's connection for our own: sharing it would hide the parent's death."""
        if self._key is None or self._closing:
            self.discard()
        else:
            self._resume()
            self._start_thread()

    def _await_grant(self, frames: FrameSocket[pb.LeaseFrame], ready_by: float) -> pb.ShardKey:
        stage = None
        while True:
            try:
                frame, descriptors = frames.receive()
            except TimeoutError:
                if stage is None:
                    raise
                raise UnavailableError(
                    f"the keeper at {self._folder.lease} is still in stage {stage}; "
                    "raise the timeout, or follow it with `weightcache status --wait`"
                ) from None
            if frame.HasField("grant"):
                self.descriptors = descriptors
                return frame.grant
            close_all(descriptors)
            if frame.HasField("refusal"):
                kind = _REFUSALS.get(frame.refusal.reason, UnavailableError)
                raise kind(
                    f"the keeper at {self._folder.lease} refused: {frame.refusal.message}",
                    reason=frame.refusal.reason,
                )
            if frame.HasField("waiting"):
                stage = frame.waiting
                log.info("waiting for the keeper, which is in stage %s", stage)
                left = ready_by - time.monotonic()
                frames.socket.settimeout(None if left == math.inf else max(left, 1e-3))

    def _connect(self, greeting: pb.LeaseFrame) -> FrameSocket[pb.LeaseFrame]:
        self._disconnect()
        frames = self._frames = FrameSocket(socket.socket(socket.AF_UNIX), pb.LeaseFrame, MAX_LEASE_FRAME)
        frames.socket.settimeout(_ANSWER_SECONDS)
        frames.socket.connect(os.fspath(self._folder.lease))
        greeting.version = LEASE_VERSION
        frames.send(greeting)
        return frames

    def _disconnect(self) -> None:
        frames, self._frames = self._frames, None
        if frames:
            frames.close()

    def _resume(self) -> None:
        try:
            self._connect(pb.LeaseFrame(resume=self._key))
        except OSError:
            self._disconnect()

    def _start_thread(self) -> None:
        threading.Thread(target=self._hold, name="weightcache-lease", daemon=True).start()

    def _hold(self) -> None:
        while not self._closing:
            if self._frames:
                self._listen(self._frames)
                self._disconnect()
            else:
                time.sleep(_RETRY_SECONDS)
                self._resume()
        self.discard()

    def _listen(self, frames: FrameSocket[pb.LeaseFrame]) -> None:
        try:
            frames.socket.settimeout(None)
            while True:
                frame, descriptors = frames.receive()
                close_all(descriptors)
                if frame.recall:
                    frames.send(pb.LeaseFrame(version=LEASE_VERSION, offer=self._key), self.descriptors)
                elif frame.draining:
                    log.warning("the keeper at %s is shutting down", self._folder.lease)
        except OSError:
            if not self._closing:
                log.warning("lost the keeper at %s; keeping the mapped weights", self._folder.lease)


_links: set[_Link] = set()


def _swap_inherited_leases() -> None:
    for link in list(_links):
        link.after_fork()


os.register_at_fork(after_in_child=_swap_inherited_leases)
