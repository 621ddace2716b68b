"""The keeper's hold on its socket folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir


@contextmanager
def claim(folder: SocketDir) -> Iterator[None]:
    """Lock the folder against a second keeper, and clear the sockets of a dead one."""

    def remove_sockets() -> None:
        folder.grpc.unlink(missing_ok=True)
        folder.lease.unlink(missing_ok=True)

    with ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(folder.lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_sockets()
        except BlockingIOError:
            raise SettingsError(
                f"another keeper serves {folder.path}; stop it or choose another folder"
            ) from None
        except OSError as error:
            raise SettingsError(
                f"cannot use {folder.path} as the socket folder: {error.strerror}; choose a writable folder"
            ) from None
        stack.callback(remove_sockets)
        yield


@contextmanager
def creating_for(any_user: bool) -> Iterator[None]:
    """Sockets bound inside get their permissions from the start, with no moment before a chmod."""
    before = os.umask(0o111 if any_user else 0o177)
    try:
        yield
    finally:
        os.umask(before)


def save_manifest(folder: SocketDir, manifest: pb.Manifest) -> None:
    """Outlives this keeper, so that the next can check what engines hand back."""
    path = folder.manifest(manifest.key)
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(manifest.SerializeToString())
        partial.replace(path)
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}; check the socket folder") from None
