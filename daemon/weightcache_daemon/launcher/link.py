"""The launcher's connection to its keeper, which it keeps through the keeper's restarts."""

import contextlib
import logging
import time
from collections.abc import Iterator

from weightcache.errors import UnavailableError
from weightcache.lease import greet, refused
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import FrameSocket
from weightcache.protocol.sockets import SocketDir
from weightcache.rpc import no_keeper

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_LONGEST_READ_SECONDS = 86400.0


class Link:
    def __init__(self, folder: SocketDir) -> None:
        self._folder = folder
        self._frames: FrameSocket[pb.LeaseFrame] | None = None

    def await_launch(self, engine: str, seconds: float) -> pb.Launch:
        deadline, stage = time.monotonic() + seconds, None
        while True:
            try:
                frames = self._connect(pb.LeaseFrame(launching=engine))
                while True:
                    frames.socket.settimeout(min(max(deadline - time.monotonic(), 1), _LONGEST_READ_SECONDS))
                    frame, _ = frames.receive()
                    if frame.HasField("launch"):
                        frames.socket.settimeout(None)
                        return frame.launch
                    if frame.HasField("refusal"):
                        raise refused(self._folder, frame.refusal)
                    if frame.waiting not in ("", stage):
                        log.info("weightcache: waiting for the daemon, in stage %s", stage := frame.waiting)
            except OSError as error:
                if time.monotonic() < deadline:
                    time.sleep(_RETRY_SECONDS)
                elif stage:
                    raise UnavailableError(
                        f"the daemon is not ready after {seconds:g} s: {stage}; raise --timeout"
                    ) from None
                else:
                    raise no_keeper(self._folder.lease, error.strerror or str(error)) from None

    def news(self, key: pb.ShardKey) -> Iterator[pb.LeaseFrame]:
        """For ever. A keeper takes its daemon with it, so the loss of one is news too."""
        while True:
            with contextlib.suppress(OSError):
                frames = self._frames or self._connect(pb.LeaseFrame(resume=key))
                while True:
                    yield frames.receive()[0]
            self.close()
            yield pb.LeaseFrame(superseded=True)
            time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        if self._frames:
            self._frames.close()
        self._frames = None

    def _connect(self, greeting: pb.LeaseFrame) -> FrameSocket[pb.LeaseFrame]:
        self.close()
        self._frames = greet(self._folder, greeting)
        return self._frames
