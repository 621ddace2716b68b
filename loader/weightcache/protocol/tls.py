"""Mutual TLS between keepers, and between the operator and a keeper."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from weightcache.errors import SettingsError

PEM_VARIABLE = "WEIGHTCACHE_TLS_PEM"
# Every certificate is for this name, since a keeper's address is not known when its certificate is made.
HOST_NAME = "weightcache"
TLS_OPTIONS = (("grpc.ssl_target_name_override", HOST_NAME),)
_CERTIFICATE_END = b"-----END CERTIFICATE-----"


@dataclass(frozen=True)
class Identity:
    """A private key, its certificate, and then the authority's unless that one is self-signed."""

    pem: bytes = field(repr=False)

    @classmethod
    def own(cls) -> Identity | None:
        pem = os.environb.get(PEM_VARIABLE.encode(), b"").strip()
        if pem and not (b"PRIVATE KEY-----" in pem and _CERTIFICATE_END in pem):
            raise SettingsError(f"{PEM_VARIABLE} must hold a private key and a certificate, as PEM text")
        return cls(pem) if pem else None

    @classmethod
    def needed_for(cls, purpose: str) -> Identity:
        if identity := cls.own():
            return identity
        raise SettingsError(f"{purpose} needs the key that the keepers share; set {PEM_VARIABLE}")

    @property
    def parts(self) -> tuple[bytes, bytes, bytes]:
        """The trusted certificates, the key and the chain. gRPC picks each from the text by its label."""
        return self.pem, self.pem, self.pem.partition(_CERTIFICATE_END)[0] + _CERTIFICATE_END
