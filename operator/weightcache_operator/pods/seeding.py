"""The token with which a cache's replicas fetch each other's tuning tables."""

from weightcache.protocol.sockets import SEED_FROM_VARIABLE, SEED_TOKEN_VARIABLE
from weightcache_operator.api.core import EnvVar
from weightcache_operator.api.names import PEERS_ANNOTATION, SEED_ROLE, Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import from_annotation

_KEY = "token"


def secret(cache: WeightCache, token: str) -> Object:
    metadata = owned_metadata(cache, _name(cache), SEED_ROLE)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {_KEY: token}}


def variables(cache: WeightCache) -> list[EnvVar]:
    """The kubelet reads the peers as the container starts, which can be long after its pod was made."""
    source = {"name": _name(cache), "key": _KEY, "optional": True}  # without it, a keeper tunes by itself
    return [
        {"name": SEED_TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": source}},
        from_annotation(SEED_FROM_VARIABLE, PEERS_ANNOTATION),
    ]


def _name(cache: WeightCache) -> str:
    return f"weightcache-seed-{cache.metadata.uid}"
