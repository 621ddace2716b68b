"""The engine's side of a lease: a connection that stays open for as long as it maps a shard."""

from __future__ import annotations

import _thread
import contextlib
import logging
import math
import os
import socket
import time
import weakref
from collections.abc import Callable

from weightcache.client.rpc import no_keeper
from weightcache.errors import CacheMissError, ProtocolError, UnavailableError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import (
    LEASE_VERSION,
    MAX_LEASE_FRAME,
    MAX_MANIFEST_FRAME,
    RANK_NEEDED,
    FrameSocket,
    close_all,
)
from weightcache.protocol.manifest import check_outline
from weightcache.protocol.sockets import FAILURE_FILE_VARIABLE, SocketDir
from weightcache.protocol.status import Result, Stage, as_failure, failure_line

log = logging.getLogger("weightcache")

_APPEAR_SECONDS = 3.0  # how long a missing keeper is waited for when the caller gives no timeout
_ANSWER_SECONDS = 10.0  # a live keeper answers at once, if only to say "wait"
_LEAST_ANSWER_SECONDS = 2.0  # however short the caller's timeout is
_SUCCESSOR_SECONDS = 30.0  # with no timeout, for a keeper that went away while it was waited for
_RETRY_SECONDS = 0.1
_REFUSED_SECONDS = 5.0
_FOR_EVER_SECONDS = 1e9  # a socket's timeout overflows soon after
_LAST_WORDS = 1000  # characters, since the kubelet drops the start of a long message
_REFUSALS = {"CacheMiss": CacheMissError, RANK_NEEDED: CacheMissError, "ProtocolError": ProtocolError}


def refused(folder: SocketDir, refusal: pb.Failure) -> WeightCacheError:
    kind = _REFUSALS.get(refusal.reason, UnavailableError)
    return kind(f"the keeper at {folder.lease} refused: {refusal.message}", reason=refusal.reason)


def greet(
    folder: SocketDir, greeting: pb.LeaseFrame, timeout: float | None = None
) -> FrameSocket[pb.LeaseFrame]:
    """A connection that will carry no manifest, with its first frame sent. Raises OSError."""
    frames = FrameSocket(socket.socket(socket.AF_UNIX), pb.LeaseFrame, MAX_LEASE_FRAME)
    greeting.version = LEASE_VERSION
    try:
        frames.socket.settimeout(timeout)
        with folder.addressable() as short:
            frames.socket.connect(os.fspath(short.lease))
        frames.send(greeting)
    except BaseException:
        frames.close()
        raise
    return frames


def leave_last_words(miss: CacheMissError | None) -> None:
    """A pod's termination message tells the operator of a miss. A hit or a fallback takes that back."""
    if path := os.environ.get(FAILURE_FILE_VARIABLE):
        with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
            file.write(failure_line(as_failure(miss))[:_LAST_WORDS] if miss else "")


def count_miss(folder: SocketDir, reason: str, miss: CacheMissError) -> None:
    leave_last_words(miss)
    tally(folder, Result.MISS, reason)


def tally(folder: SocketDir, result: str, reason: str) -> None:
    """For the keeper's metrics, if one listens. Never waits."""
    if result == Result.FALLBACK:
        leave_last_words(None)
    with contextlib.suppress(OSError):
        greet(folder, pb.LeaseFrame(tally=pb.Tally(result=result, reason=reason)), timeout=0).close()


def is_replaced(folder: SocketDir, key: pb.ShardKey) -> bool:
    """Whether an attach would now give another shard. Waits for a reload, and for no absent keeper."""
    link, wanted = _Link(folder), pb.Acquire(component=key.component, rank=key.rank)
    try:
        return bool(link.acquire(wanted, None, appear_seconds=0).key != key)
    except WeightCacheError:
        return False
    finally:
        link.discard()


class Lease:
    """Closes once nothing refers to it. Every mapping does, so it lasts as long as any tensor."""

    def __init__(
        self,
        folder: SocketDir,
        wanted: pb.Acquire,
        timeout: float | None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """`meanwhile` is called while the keeper works on its answer."""
        link = self._link = _Link(folder)
        self.close = weakref.finalize(self, link.hang_up)
        self.close.atexit = False
        try:
            grant = link.acquire(wanted, timeout, meanwhile)
            check_outline(grant.published.manifest)
        except BaseException:
            self.close()
            raise
        self.ticket = grant.ticket
        self.published = grant.published
        self.descriptors = link.descriptors
        self._is_unchecked = grant.is_unchecked

    def is_current(self) -> bool:
        """Waits for the keeper's word on an unchecked grant. Ask once."""
        with contextlib.suppress(OSError):
            return not self._is_unchecked or self._link.receive().is_current
        return False

    def note_copy(self, stamp: str) -> None:
        with contextlib.suppress(OSError):
            self._link.send(pb.LeaseFrame(copy_found=stamp))

    def note_hit(self) -> None:
        leave_last_words(None)
        with contextlib.suppress(OSError):
            self._link.send(pb.LeaseFrame(tally=pb.Tally(result=Result.HIT)))

    def hold(self, on_loss: Callable[[], object] | None) -> None:
        """From now on follow the keeper, through its restarts and this process's forks."""
        self._link.hold(on_loss)

    def hand_off(self, release: bool) -> bool | None:
        """Instead of `hold`. Whether the keeper has let go of the shard, or None if it has gone."""
        try:
            return self._link.hand_off(release)
        except OSError:
            return None
        finally:
            self.close()


class _Link:
    """The connection and its thread. Apart from Lease, so that the thread does not keep that alive."""

    def __init__(self, folder: SocketDir) -> None:
        # Kept open so that the memory can be handed to a keeper that has lost it.
        self.descriptors: tuple[int, ...] = ()
        self._folder = folder
        self._key: pb.ShardKey | None = None
        self._stage: str | None = None  # in which the keeper has told us to wait
        self._frames: FrameSocket[pb.LeaseFrame] | None = None
        self._on_loss: Callable[[], object] | None = None
        self._held = self._closing = False
        _links.add(self)

    def acquire(
        self,
        wanted: pb.Acquire,
        timeout: float | None,
        meanwhile: Callable[[], object] = lambda: None,
        appear_seconds: float = _APPEAR_SECONDS,
    ) -> pb.Grant:
        wanted.with_manifest = True  # a keeper of 0.1.0 would leave it out
        start = time.monotonic()
        appear_by = start + (appear_seconds if timeout is None else timeout)
        ready_by = math.inf if timeout is None else start + timeout
        while True:
            self._stage = None
            patience = min(max(ready_by - time.monotonic(), _LEAST_ANSWER_SECONDS), _ANSWER_SECONDS)
            try:
                frames = self._connect(pb.LeaseFrame(acquire=wanted), patience)
                meanwhile()
                grant = self._await_grant(frames, ready_by)
            except OSError as error:
                failure = no_keeper(self._folder.lease, error.strerror or str(error))
            except UnavailableError as error:
                if error.reason != Stage.DRAINING:
                    raise
                failure = error
            else:
                self._key = grant.key
                return grant
            if self._stage and timeout is None:
                appear_by = time.monotonic() + _SUCCESSOR_SECONDS
            if time.monotonic() >= appear_by:
                raise failure
            time.sleep(_RETRY_SECONDS)

    def send(self, frame: pb.LeaseFrame, descriptors: tuple[int, ...] = ()) -> FrameSocket[pb.LeaseFrame]:
        if not self._frames:
            raise ConnectionResetError("the lease is closed")
        frame.version = LEASE_VERSION
        self._frames.send(frame, descriptors)
        return self._frames

    def receive(self) -> pb.LeaseFrame:
        assert self._frames
        frame, descriptors = self._frames.receive()
        close_all(descriptors)
        return frame

    def hold(self, on_loss: Callable[[], object] | None) -> None:
        self._on_loss, self._held = on_loss, True
        _thread.start_new_thread(self._follow, ())  # a Thread would have the attach wait until it runs

    def hand_off(self, release: bool) -> bool:
        self._close_descriptors()
        self.send(pb.LeaseFrame(hand_off=pb.HandOff(release=release))).socket.settimeout(_ANSWER_SECONDS)
        while True:
            if (frame := self.receive()).HasField("released"):
                return frame.released

    def hang_up(self) -> None:
        """Wake the thread, which cleans up. Takes no lock, as the garbage collector calls it."""
        self._closing = True
        if not self._held:
            self.discard()
        elif frames := self._frames:
            with contextlib.suppress(OSError):
                frames.socket.shutdown(socket.SHUT_RDWR)

    def discard(self) -> None:
        _links.discard(self)
        self._disconnect()
        self._close_descriptors()

    def after_fork(self) -> None:
        """Swap the parent's connection for our own: sharing it would hide the parent's death."""
        if self._held and not self._closing:
            self._resume()
            self.hold(self._on_loss)
        else:
            self.discard()

    def _close_descriptors(self) -> None:
        descriptors, self.descriptors = self.descriptors, ()
        close_all(descriptors)

    def _await_grant(self, frames: FrameSocket[pb.LeaseFrame], ready_by: float) -> pb.Grant:
        while True:
            try:
                frame, descriptors = frames.receive()
            except TimeoutError:
                if self._stage is None:
                    raise
                raise UnavailableError(
                    f"the keeper at {self._folder.lease} is still in stage {self._stage}; "
                    "raise the timeout, or follow it with `weightcache status --wait`"
                ) from None
            if frame.version > LEASE_VERSION:
                close_all(descriptors)
                raise ProtocolError(
                    f"the keeper at {self._folder.lease} speaks lease version {frame.version} and this "
                    f"loader {LEASE_VERSION}; use one release of weightcache for both"
                )
            if frame.HasField("grant"):
                self.descriptors = descriptors
                return frame.grant
            close_all(descriptors)
            if frame.HasField("refusal"):
                raise refused(self._folder, frame.refusal)
            if frame.HasField("waiting"):
                self._stage = frame.waiting
                log.info("waiting for the keeper, which is in stage %s", self._stage)
                left = ready_by - time.monotonic()
                frames.socket.settimeout(None if left > _FOR_EVER_SECONDS else max(left, 1e-3))

    def _connect(
        self, greeting: pb.LeaseFrame, timeout: float = _ANSWER_SECONDS
    ) -> FrameSocket[pb.LeaseFrame]:
        self._disconnect()
        frames = self._frames = FrameSocket(socket.socket(socket.AF_UNIX), pb.LeaseFrame, MAX_MANIFEST_FRAME)
        frames.socket.settimeout(timeout)
        with self._folder.addressable() as short:
            frames.socket.connect(os.fspath(short.lease))
        return self.send(greeting)

    def _disconnect(self) -> None:
        frames, self._frames = self._frames, None
        if frames:
            frames.close()

    def _resume(self) -> None:
        try:
            self._connect(pb.LeaseFrame(resume=self._key))
        except OSError:
            self._disconnect()

    def _follow(self) -> None:
        while not self._closing:
            if self._frames:
                with contextlib.suppress(OSError):
                    self._listen(self._frames)
                self._disconnect()
                if not self._closing:
                    self._report_loss()
            else:
                time.sleep(_RETRY_SECONDS)
                self._resume()
        self.discard()

    def _listen(self, frames: FrameSocket[pb.LeaseFrame]) -> None:
        frames.socket.settimeout(None)
        while True:
            if (frame := self.receive()).recall:
                self.send(pb.LeaseFrame(offer=self._key), self.descriptors)
            elif frame.draining:
                log.warning("the keeper at %s is shutting down", self._folder.lease)
            elif frame.HasField("refusal"):
                log.warning("%s", refused(self._folder, frame.refusal))
                time.sleep(_REFUSED_SECONDS)

    def _report_loss(self) -> None:
        on_loss, self._on_loss = self._on_loss, None
        log.warning("lost the keeper at %s", self._folder.lease)
        try:
            if on_loss:
                on_loss()
        except Exception:
            log.exception("on_loss failed")


_links: set[_Link] = set()


def _swap_inherited_leases() -> None:
    for link in list(_links):
        link.after_fork()


os.register_at_fork(after_in_child=_swap_inherited_leases)
