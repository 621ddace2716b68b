"""How a keeper gets its cache's key, and the addresses of the keepers that can seed it."""

from weightcache.protocol.sockets import SEED_FROM_VARIABLE
from weightcache.protocol.tls import PEM_VARIABLE, Identity
from weightcache_operator.api.core import EnvVar, PodBody
from weightcache_operator.api.names import PEERS_ANNOTATION, TLS_ROLE, Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import containers_of, from_annotation

_PREFIX = "weightcache-tls-"
_KEY = "tls.pem"


def secret(cache: WeightCache, identity: Identity) -> Object:
    metadata = owned_metadata(cache, _PREFIX + cache.metadata.uid, TLS_ROLE)
    data = {_KEY: identity.pem.decode()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}


def variables(cache: WeightCache) -> list[EnvVar]:
    """The kubelet reads the peers as the container starts, which can be long after its pod was made."""
    # An engine pod outlives its cache and that one's Secret, and its containers must still restart.
    source = {"name": _PREFIX + cache.metadata.uid, "key": _KEY, "optional": cache.spec.in_engine_pod}
    return [
        {"name": PEM_VARIABLE, "valueFrom": {"secretKeyRef": source}},
        from_annotation(SEED_FROM_VARIABLE, PEERS_ANNOTATION),
    ]


def keyed_for(pod: PodBody) -> str | None:
    """The UID of the cache whose key the pod has. None for a pod of release 0.1.0, which has no TLS."""
    for container in containers_of(pod["spec"]):
        for variable in container.get("env", ()):
            name = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("name", "")
            if variable["name"] == PEM_VARIABLE and name.startswith(_PREFIX):
                return str(name.removeprefix(_PREFIX))
    return None
