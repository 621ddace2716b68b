"""The loader: maps the weights that a WeightCache keeper holds, with no copy."""

from weightcache.attachment import Attachment, attach
from weightcache.errors import (
    CacheMissError,
    DeviceError,
    ProtocolError,
    SettingsError,
    UnavailableError,
    WeightCacheError,
)
from weightcache.pretrained import attachment_of, fallback_counts, from_pretrained

__all__ = [
    "Attachment",
    "CacheMissError",
    "DeviceError",
    "ProtocolError",
    "SettingsError",
    "UnavailableError",
    "WeightCacheError",
    "attach",
    "attachment_of",
    "fallback_counts",
    "from_pretrained",
]
