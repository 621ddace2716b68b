"""The loader: maps the weights that a WeightCache keeper holds, with no copy."""

from weightcache.attachment import Attachment, attach
from weightcache.errors import (
    CacheMissError,
    DeviceError,
    InvalidModelError,
    ModelNotFoundError,
    ProtocolError,
    SettingsError,
    UnavailableError,
    WeightCacheError,
)
from weightcache.pretrained import attachment_of, fallback_counts, from_pretrained
from weightcache.protocol.fingerprint import Traits, Wanted
from weightcache.publication import BuildRequest, Publication, publish

__all__ = [
    "Attachment",
    "BuildRequest",
    "CacheMissError",
    "DeviceError",
    "InvalidModelError",
    "ModelNotFoundError",
    "ProtocolError",
    "Publication",
    "SettingsError",
    "Traits",
    "UnavailableError",
    "Wanted",
    "WeightCacheError",
    "attach",
    "attachment_of",
    "fallback_counts",
    "from_pretrained",
    "publish",
]
