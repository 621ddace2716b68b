"""Errors, typed by what the caller can do about them."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WeightCacheError(Exception):
    """The base of every error. `reason` is the word that conditions and counters use for it."""

    reason = "Error"

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        if reason is not None:
            self.reason = reason


class SettingsError(WeightCacheError):
    """An argument or an environment variable is wrong."""

    reason = "InvalidSettings"


class UnavailableError(WeightCacheError):
    """No keeper answers, or it has no weights to give. A later try may work."""

    reason = "Unavailable"


class CacheMissError(WeightCacheError):
    """The keeper holds something other than what was asked for."""

    reason = "CacheMiss"


class ModelNotFoundError(WeightCacheError):
    """There is no checkpoint under that name or path."""

    reason = "ModelNotFound"


class InvalidModelError(WeightCacheError):
    """A checkpoint is damaged or incomplete, or its engine cannot load it."""

    reason = "InvalidModel"


class UnprovenError(WeightCacheError):
    """A model that was attached is not the one that was loaded, so the cache is not offered."""

    reason = "ProofFailed"


class DeviceError(WeightCacheError):
    """Memory could not be allocated or mapped."""

    reason = "DeviceError"
    OUT_OF_MEMORY = "OutOfMemory"


class ProtocolError(WeightCacheError):
    """The keeper and the loader do not understand each other."""

    reason = "ProtocolError"


@contextmanager
def explained_by(explain: Callable[[Exception], WeightCacheError]) -> Iterator[None]:
    """Around a library whose errors share no base, even between its versions. Ours pass as they are."""
    try:
        yield
    except WeightCacheError:
        raise
    except Exception as error:
        raise explain(error) from None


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
