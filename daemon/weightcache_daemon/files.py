"""Files that are written whole, and folders for scratch work."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from weightcache_daemon.errors import BuilderError


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    tempfile.tempdir = None  # the one that was chosen earlier may have been swept away
    try:
        return tempfile.TemporaryDirectory(prefix="weightcache", ignore_cleanup_errors=True)
    except OSError as error:
        raise BuilderError(
            f"cannot make a temporary folder: {error.strerror}; free some space, or set TMPDIR"
        ) from None


def write_whole(path: Path, content: bytes, mode: int) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            os.fchmod(descriptor, mode)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
