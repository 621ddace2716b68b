"""Short gRPC calls to a keeper, made safe for a process that forks."""

import os
import threading
import time
from contextlib import ExitStack

from weightcache.errors import UnavailableError
from weightcache.protocol.services import CHANNEL_OPTIONS, Method, ReplyT, RequestT
from weightcache.protocol.sockets import SocketDir

_CALL_SECONDS = 10.0
# gRPC's threads go on closing a channel after close() returns, and a child forked meanwhile can hang.
_SETTLE_SECONDS = 0.2


class _ForkGuard:
    """Holds a fork back while a channel is open or closing."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._settled_at = 0.0
        os.register_at_fork(
            before=self._before_fork, after_in_parent=lambda: self._lock.release(), after_in_child=self._reset
        )

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._settled_at = time.monotonic() + _SETTLE_SECONDS
        self._lock.release()

    def _before_fork(self) -> None:
        self._lock.acquire()
        time.sleep(max(0.0, self._settled_at - time.monotonic()))

    def _reset(self) -> None:
        self._lock = threading.RLock()


_fork_guard = _ForkGuard()


def call(folder: SocketDir, method: Method[RequestT, ReplyT], request: RequestT) -> ReplyT:
    import grpc  # here, as an attach seldom needs it

    with _fork_guard, ExitStack() as stack:
        try:
            target = stack.enter_context(folder.addressable()).grpc_target
            channel = stack.enter_context(grpc.insecure_channel(target, CHANNEL_OPTIONS))
            reply: ReplyT = method.on(channel)(request, timeout=_CALL_SECONDS)
            return reply
        except grpc.RpcError as error:
            # Raised outside this block, so that no traceback keeps the call's threads alive.
            cause = (error.details() or error.code().name).rpartition("error: ")[2]
        except OSError as error:
            cause = error.strerror or str(error)
    raise no_keeper(folder.grpc, cause)


def no_keeper(socket_path: os.PathLike[str], cause: str) -> UnavailableError:
    return UnavailableError(
        f"no keeper answers at {socket_path} ({cause}); check that `weightcache serve` runs with this "
        "socket folder and lets this user in, or in Kubernetes that the WeightCache is Ready"
    )
