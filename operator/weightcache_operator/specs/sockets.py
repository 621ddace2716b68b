"""The socket volume: a folder on each node, behind a claim because Pod Security refuses hostPath."""

from weightcache_operator.api.names import (
    OWNER_LABEL,
    OWNER_NAMESPACE_LABEL,
    ROLE_LABEL,
    SOCKETS_ROLE,
    Object,
)
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs.ownership import owned_metadata

VOLUME_PREFIX = "weightcache-"
_SIZE = {"storage": "1Mi"}  # required, and not enforced on a host folder
_SHARED = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}


def claim_name(cache_name: str) -> str:
    """Follows from the name alone, as the webhook may run before the cache exists."""
    return f"{cache_name}-weightcache-sockets"


def volume_name(cache: WeightCache) -> str:
    return VOLUME_PREFIX + cache.metadata.uid


def claim(cache: WeightCache) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": owned_metadata(cache, claim_name(cache.metadata.name), SOCKETS_ROLE),
        "spec": {**_SHARED, "volumeName": volume_name(cache), "resources": {"requests": _SIZE}},
    }


def volume(cache: WeightCache, node_root: str) -> Object:
    owner = cache.metadata
    labels = {ROLE_LABEL: SOCKETS_ROLE, OWNER_LABEL: owner.name, OWNER_NAMESPACE_LABEL: owner.namespace}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": volume_name(cache), "labels": labels},
        "spec": {
            **_SHARED,
            "capacity": _SIZE,
            "persistentVolumeReclaimPolicy": "Retain",
            # Reserved from the start, so that no other namespace can claim it.
            "claimRef": {"namespace": owner.namespace, "name": claim_name(owner.name)},
            # "Directory" makes the kubelet wait for the node agent, and not make a folder for root alone.
            "hostPath": {"path": f"{node_root}/{volume_name(cache)}", "type": "Directory"},
        },
    }
