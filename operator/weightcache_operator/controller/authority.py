"""Signs the certificates with which the controller and a cache's keepers know each other.

One key serves every cache, under another issuer's name for each. So a keeper trusts no other cache's
certificate, and the controller has nothing to store or to read back.
"""

import os
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from weightcache.protocol.tls import HOST_NAME, Identity
from weightcache_operator.installation import SetupError
from weightcache_operator.kube import ApiError, connect

KEY_VARIABLE = "WEIGHTCACHE_AUTHORITY_KEY"
# A keeper cannot take a new certificate without a restart, so none expires. RFC 5280 gives the last date.
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Authority:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key

    @classmethod
    def own(cls) -> Self:
        try:
            key = serialization.load_pem_private_key(os.environ.get(KEY_VARIABLE, "").encode(), None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise SetupError(
                f"{KEY_VARIABLE} holds no elliptic-curve key: set it from the Secret of make-key"
            )
        return cls(key)

    def issue(self, cache_uid: str) -> Identity:
        key, issuer = new_key(), _name(x509.NameOID.ORGANIZATION_NAME, cache_uid)
        own = self._certificate(_name(x509.NameOID.COMMON_NAME, HOST_NAME), key, issuer)
        return Identity(_pem(key) + own + self._certificate(issuer, self._key, issuer))

    def _certificate(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, issuer: x509.Name) -> bytes:
        return (
            x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *_VALID)
            .add_extension(x509.BasicConstraints(ca=key is self._key, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)]), critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


async def make_key(namespace: str, name: str) -> None:
    """Helm does not make it, as `helm template` would make another each time and an uninstall delete it."""
    kube, metadata = await connect(), {"namespace": namespace, "name": name}
    data = {"key.pem": _pem(new_key()).decode()}
    try:
        await kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})
    except ApiError as error:
        if error.code != HTTPStatus.CONFLICT:
            raise SetupError(f"cannot make the Secret {namespace}/{name}: {error}") from None
    finally:
        await kube.close()


def _name(kind: x509.ObjectIdentifier, value: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(kind, value)])


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
