"""The loader: maps the weights that a WeightCache keeper holds, with no copy."""

from weightcache.client.accounting import external_bytes
from weightcache.client.attachment import Attachment, attach
from weightcache.client.publication import BuildRequest, Publication, publish
from weightcache.client.turn import await_turn, listen
from weightcache.client.warmup import WarmUpRequest
from weightcache.engines.transformers.pretrained import attachment_of, fallback_counts, from_pretrained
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
from weightcache.protocol.fingerprint import Traits, Wanted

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
