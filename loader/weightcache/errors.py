"""Errors, typed by what the caller can do about them."""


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
