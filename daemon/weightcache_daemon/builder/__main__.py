"""The builder process. Its arguments are the descriptor of a socket to the keeper, and a job."""

import contextlib
import os
import socket
import sys
import threading
import traceback

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import FrameSocket
from weightcache_daemon.builder.build import build
from weightcache_daemon.builder.job import MAX_REPORT_BYTES, Job
from weightcache_daemon.errors import BuilderError


def _exit_with(keeper: socket.socket) -> None:
    """The keeper never writes, so this wakes only when it has gone."""
    with contextlib.suppress(OSError):
        keeper.recv(1)
    os._exit(1)


def main() -> int:
    keeper = FrameSocket(socket.socket(fileno=int(sys.argv[1])), pb.BuilderReport, MAX_REPORT_BYTES)
    keeper.socket.set_inheritable(False)
    watcher = threading.Thread(target=_exit_with, args=(keeper.socket,), daemon=True)
    watcher.start()
    job = Job.from_json(sys.argv[2])
    try:
        built = build(job, keeper.send)
    except WeightCacheError as error:
        keeper.send(pb.BuilderReport(failure=pb.Failure(reason=error.reason, message=str(error))))
        return 1
    except Exception as error:
        traceback.print_exc()
        failure = pb.Failure(reason=BuilderError.reason, message=f"{type(error).__name__}: {error}")
        keeper.send(pb.BuilderReport(failure=failure))
        return 1

    descriptors = [handle for handle in built.handles if isinstance(handle, int)]
    ipc_handles = [handle for handle in built.handles if isinstance(handle, bytes)]
    published = pb.ManifestReply(manifest=built.manifest, ipc_handles=ipc_handles)
    keeper.send(pb.BuilderReport(published=published), descriptors)
    if ipc_handles:
        watcher.join()  # the memory is this process's, so it stays as the exporter
    return 0


if __name__ == "__main__":
    os._exit(main())  # the kernel frees everything, sooner than torch's teardown would
