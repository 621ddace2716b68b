"""The folder in which an engine's daemon puts its sockets."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from weightcache.errors import SettingsError
from weightcache.protocol.sockets import MAX_SOCKET_PATH, SocketDir
from weightcache_daemon.native.base import Engine

_KEYED = re.compile(r"[0-9a-f]{12}")
_DAEMONS_OWN = (".sock", ".lock", ".ready")


def clear(folder: SocketDir) -> None:
    """A dead daemon's socket is an error to SGLang, and its ready file a lie."""
    for path in folder.path.iterdir():
        is_keyed = _KEYED.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
        if is_keyed and all(name.endswith(_DAEMONS_OWN) for name in os.listdir(path)):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def fresh(folder: SocketDir, engine: Engine) -> Iterator[None]:
    if (excess := len(os.fsencode(engine.folder)) + 1 + engine.LONGEST_SOCKET_NAME - MAX_SOCKET_PATH) > 0:
        raise SettingsError(
            f"the daemon's socket paths would be too long; shorten {folder.path} by {excess} characters"
        )
    clear(folder)
    engine.folder.mkdir(0o700, exist_ok=True)
    try:
        yield
    finally:
        clear(folder)
