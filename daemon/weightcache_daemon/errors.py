"""Why a keeper or a builder has failed. Each reason becomes a condition's."""

import errno

from weightcache.errors import DeviceError, SettingsError, WeightCacheError


class BuilderError(WeightCacheError):
    reason = "BuilderFailed"


class WarmUpError(WeightCacheError):
    reason = "WarmUpFailed"
    TIMED_OUT = "WarmUpTimedOut"
    NO_MEMORY = "WarmUpOutOfMemory"


def cannot_listen(address: str) -> SettingsError:
    return SettingsError(f"cannot listen on {address}; check the address, and that it is free")


def summary(error: BaseException) -> str:
    """One short line. A compiler's output can run to pages, and gives its cause at either end."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 700 else f"{text[:300]} ... {text[-400:]}"
    return text if isinstance(error, WeightCacheError) else f"{type(error).__name__}: {text}"


def out_of_memory(error: Exception) -> DeviceError | None:
    """Python, the kernel and torch each say it in their own way."""
    said = any(words in str(error) for words in ("allocate memory", "out of memory"))
    if said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return DeviceError("the builder ran out of memory; give it more", reason=DeviceError.OUT_OF_MEMORY)
    return None


def out_of_space(error: Exception) -> BuilderError | None:
    if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return None
    return BuilderError(
        f"cannot write {error.filename or 'a file'}: {error.strerror}; "
        "free some space or inodes in TMPDIR and the cache folder"
    )
