"""The loader: maps the weights that a WeightCache keeper holds, with no copy."""

from weightcache.accounting import external_bytes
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
from weightcache.runner import await_turn, listen
from weightcache.warmup import WarmUpRequest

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
    "WarmUpRequest",
    "WeightCacheError",
    "attach",
    "attachment_of",
    "await_turn",
    "external_bytes",
    "fallback_counts",
    "from_pretrained",
    "listen",
    "publish",
]
