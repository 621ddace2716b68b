"""Why a builder has failed. Each reason becomes a condition's."""

import errno

from weightcache.errors import DeviceError, WeightCacheError


class BuilderError(WeightCacheError):
    reason = "BuilderFailed"


def out_of_memory(error: Exception) -> DeviceError | None:
    """Python, the kernel and torch each say it in their own way."""
    said = any(words in str(error) for words in ("allocate memory", "out of memory"))
    if said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return DeviceError("the builder ran out of memory; give it more", reason="OutOfMemory")
    return None
