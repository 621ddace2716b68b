"""A folder for the time of one build."""

import tempfile

from weightcache_daemon.errors import BuilderError


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    tempfile.tempdir = None  # the one that was chosen earlier may have been swept away
    try:
        return tempfile.TemporaryDirectory(prefix="weightcache", ignore_cleanup_errors=True)
    except OSError as error:
        raise BuilderError(
            f"cannot make a temporary folder: {error.strerror}; free some space, or set TMPDIR"
        ) from None
