"""The keeper's hold on its socket folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from google.protobuf.message import DecodeError

from weightcache.errors import SettingsError
from weightcache.files import write_whole
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.keeper.shards import Key

log = logging.getLogger(__name__)


@contextmanager
def claim(folder: SocketDir) -> Iterator[SocketDir]:
    """Lock the folder against a second keeper, and clear the sockets of a dead one.

    Use the folder that this gives: the path may later be that of a new folder, with another keeper's files.
    """

    def remove_sockets() -> None:
        own.grpc.unlink(missing_ok=True)
        own.lease.unlink(missing_ok=True)

    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            own = stack.enter_context(folder.opened())
            lock = os.open(own.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_sockets()
            stack.callback(remove_sockets)
            # Binding takes an inode for each, and gRPC would not say why it had failed.
            own.grpc.touch()
            own.lease.touch()
            remove_sockets()
        except BlockingIOError:
            raise SettingsError(
                f"another keeper serves {folder.path}; stop it or choose another folder"
            ) from None
        except OSError as error:
            raise SettingsError(
                f"cannot use {folder.path} as the socket folder: {error.strerror}; choose a writable folder"
            ) from None
        yield own


@contextmanager
def creating_sockets(private: bool) -> Iterator[None]:
    """Sockets bound inside get their permissions from the start, with no moment before a chmod."""
    before = os.umask(0o177 if private else 0o111)
    try:
        yield
    finally:
        os.umask(before)


def save_manifest(folder: SocketDir, manifest: pb.Manifest) -> None:
    """Outlives this keeper, so that the next can check what engines hand back."""
    path = folder.manifest(manifest.key.component, manifest.key.rank)
    try:
        write_whole(path, manifest.SerializeToString(), 0o600)
    except OSError as error:
        log.warning(
            "Cannot write %s in the socket folder (%s), so a restart will load from disk",
            path.name,
            error.strerror,
        )


def saved_manifest(folder: SocketDir, component: str, rank: int) -> pb.Manifest | None:
    """Only one that this user wrote: its digests are all that vouches for an engine's memory."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError, DecodeError), open(os.open(folder.manifest(component, rank), flags), "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            manifest = pb.Manifest.FromString(file.read())
            if (manifest.key.component, manifest.key.rank) == (component, rank):
                return manifest
    return None


def forget_manifest(folder: SocketDir, key: Key) -> None:
    with suppress(OSError):
        folder.manifest(key.component, key.rank).unlink()
