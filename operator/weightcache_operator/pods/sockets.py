"""The socket volume: a folder on each node, behind a claim because Pod Security refuses hostPath."""

from weightcache.protocol.sockets import CACHE_DIR_VARIABLE, SOCKET_DIR_VARIABLE
from weightcache_operator.api.core import Container, EnvVar, PodSpec, Volume, VolumeMount
from weightcache_operator.api.names import (
    OWNER_LABEL,
    OWNER_NAMESPACE_LABEL,
    REPLICA_ANNOTATION,
    ROLE_LABEL,
    SOCKETS_ROLE,
    Object,
)
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import add_mounts, add_variables, add_volumes, from_annotation

VOLUME = "weightcache-sockets"
# Of a PersistentVolume's name, and so of its folder's.
VOLUME_PREFIX = "weightcache-"
PROTECTION = "kubernetes.io/pvc-protection"
_SOCKETS_PATH = "/run/weightcache"
_CACHES_PATH = "/run/weightcache-caches"
_REPLICA_VARIABLE = "WEIGHTCACHE_REPLICA"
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


def volume(cache: WeightCache, node_root: str, release: Object | None = None) -> Object:
    """A volume has no namespace, so the cache cannot own it. `release` refers to something that can."""
    owner = cache.metadata
    labels = {ROLE_LABEL: SOCKETS_ROLE, OWNER_LABEL: owner.name, OWNER_NAMESPACE_LABEL: owner.namespace}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {
            "name": volume_name(cache),
            "labels": labels,
            "ownerReferences": [release] if release else [],
        },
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


def add_volume(pod: PodSpec, cache_name: str | None) -> None:
    """The cache's, or with no name one for this pod alone."""
    volume = Volume(name=VOLUME, emptyDir={})
    if cache_name:
        volume = Volume(name=VOLUME, persistentVolumeClaim={"claimName": claim_name(cache_name)})
    add_volumes(pod, volume)


def drop_own_folder(container: Container) -> bool:
    """Whether it had one. No keeper would ever listen there."""
    before = container.get("env", [])
    container["env"] = [variable for variable in before if variable["name"] != SOCKET_DIR_VARIABLE]
    return len(before) > len(container["env"])


def mount(container: Container, *, writable: bool) -> None:
    add_mounts(
        container,
        VolumeMount(name=VOLUME, mountPath=_SOCKETS_PATH, readOnly=not writable),
        # Engines write here too. The kubelet gives the folder its parent's mode, which lets any uid in.
        VolumeMount(name=VOLUME, mountPath=_CACHES_PATH, subPath="caches"),
    )
    add_variables(
        container,
        from_annotation(_REPLICA_VARIABLE, REPLICA_ANNOTATION),
        # Replicas on one node share the volume, so each has a folder in it.
        EnvVar(name=SOCKET_DIR_VARIABLE, value=f"{_SOCKETS_PATH}/$({_REPLICA_VARIABLE})"),
        EnvVar(name=CACHE_DIR_VARIABLE, value=_CACHES_PATH),
    )
