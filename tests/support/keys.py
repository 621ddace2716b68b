"""Keys for keepers outside Kubernetes, made as the manual makes them."""

import subprocess
from functools import cache

import grpc

from weightcache.protocol.services import CHANNEL_OPTIONS
from weightcache.protocol.tls import TLS_OPTIONS, Identity

_OPENSSL = "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=weightcache"


@cache
def _made_for(owner):
    return subprocess.run(_OPENSSL.split(), capture_output=True, text=True, check=True).stdout


def pem(owner="ours"):
    """The same text for the same owner."""
    return _made_for(owner)


def keyed(owner="ours"):
    """The environment of a keeper that has this owner's key."""
    return {"WEIGHTCACHE_TLS_PEM": pem(owner)}


def channel_to(address, parts=None):
    credentials = grpc.ssl_channel_credentials(*(parts or Identity(pem().encode()).parts))
    return grpc.secure_channel(address, credentials, CHANNEL_OPTIONS + TLS_OPTIONS)
