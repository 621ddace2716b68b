"""Why a daemon cannot serve. Each reason becomes a condition's."""

from weightcache.errors import WeightCacheError


class ModelNotFoundError(WeightCacheError):
    reason = "ModelNotFound"


class InvalidModelError(WeightCacheError):
    reason = "InvalidModel"


class BuilderError(WeightCacheError):
    reason = "BuilderFailed"
