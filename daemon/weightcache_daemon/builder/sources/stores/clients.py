"""Makes a store's client from the variables that KServe gives its downloads."""

import os
import threading
from typing import Any

from weightcache.protocol.fingerprint import GCS_SCHEME

CONNECTIONS = 16
_GCS_ENDPOINT = "https://storage.googleapis.com"
_GCS_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"


def client_for(url: str) -> Any:
    """Cloud Storage's XML API reads as S3 does, so one client serves both."""
    return _gcs() if url.startswith(GCS_SCHEME) else _s3()


def _s3() -> Any:
    """botocore itself finds keys, profiles, IRSA, EKS Pod Identity, AWS_ENDPOINT_URL and AWS_CA_BUNDLE."""
    host = None if os.environ.get("AWS_ENDPOINT_URL") else os.environ.get("S3_ENDPOINT")
    scheme = "" if "://" in (host or "") else "https://" if _is_on("S3_USE_HTTPS", True) else "http://"
    return _client(
        is_signed=not _is_on("awsAnonymousCredential", False),
        addressing="virtual" if _is_on("S3_USER_VIRTUAL_BUCKET", False) else "auto",  # as KServe spells it
        endpoint_url=scheme + host if host else None,
        region_name=os.environ.get("AWS_REGION") or None,
        verify=None if _is_on("S3_VERIFY_SSL", True) else False,
    )


def _gcs() -> Any:
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    endpoint = os.environ.get("STORAGE_EMULATOR_HOST") or _GCS_ENDPOINT
    client = _client(is_signed=False, addressing="path", endpoint_url=endpoint, region_name="auto")
    try:
        credentials, _ = google.auth.default(scopes=[_GCS_SCOPE])
    except DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return client  # a public bucket needs none
    transport, turn = Request(), threading.Lock()

    def authorize(request: Any, **_: object) -> None:
        with turn:  # or every thread would renew the token
            credentials.before_request(transport, request.method, request.url, request.headers)

    client.meta.events.register("before-send.s3", authorize)
    return client


def _client(is_signed: bool, addressing: str, **options: object) -> Any:
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        signature_version=None if is_signed else botocore.UNSIGNED,
        s3={"addressing_style": addressing},
        max_pool_connections=CONNECTIONS,
        connect_timeout=10,
        retries={"mode": "standard"},
    )
    return botocore.session.get_session().create_client("s3", config=config, **options)


def _is_on(variable: str, default: bool) -> bool:
    value = os.environ.get(variable)
    return value.lower() not in ("0", "false") if value else default
