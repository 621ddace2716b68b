"""Why a keeper or a builder has failed. Each reason becomes a condition's."""

import errno

from weightcache.errors import SettingsError, WeightCacheError


class BuilderError(WeightCacheError):
    reason = "BuilderFailed"


class WarmUpError(WeightCacheError):
    reason = "WarmUpFailed"
    TIMED_OUT = "WarmUpTimedOut"
    NO_MEMORY = "WarmUpOutOfMemory"


def cannot_listen(address: str) -> SettingsError:
    return SettingsError(f"cannot listen on {address}; check the address, and that it is free")


def out_of_space(error: Exception) -> BuilderError | None:
    if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return None
    return BuilderError(
        f"cannot write {error.filename or 'a file'}: {error.strerror}; "
        "free some space or inodes in TMPDIR and the cache folder"
    )
