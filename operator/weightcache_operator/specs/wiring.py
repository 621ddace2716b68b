"""What daemon and engine pods both get: the socket volume, our packages and, for ipc, namespaces."""

from enum import StrEnum

from weightcache.protocol.sockets import CACHE_DIR_VARIABLE, SOCKET_DIR_VARIABLE
from weightcache_operator.api.names import REPLICA_ANNOTATION, Object
from weightcache_operator.api.types import Spec
from weightcache_operator.specs.sockets import claim_name

UNPRIVILEGED_UID = 65532
INIT_CONTAINER = "weightcache-packages"
_SOCKETS_VOLUME = "weightcache-sockets"
_SOCKETS_PATH = "/run/weightcache"
_CACHES_PATH = "/run/weightcache-caches"
_PACKAGES_VOLUME = "weightcache-packages"
_PACKAGES_PATH = "/weightcache"
_PACKAGES_IN_IMAGE = "/opt/weightcache/packages"
_REPLICA_VARIABLE = "WEIGHTCACHE_REPLICA"


class Wiring(StrEnum):
    """The part of a spec that shapes an engine pod, and that cannot change after its admission."""

    HOST_MEMORY = "host-memory"
    GPU = "gpu"
    GPU_AND_NAMESPACES = "gpu-and-namespaces"

    @classmethod
    def of(cls, spec: Spec) -> "Wiring":
        if spec.transport == "ipc":
            return cls.GPU_AND_NAMESPACES
        return cls.GPU if spec.gpus else cls.HOST_MEMORY


def restricted() -> Object:
    """A container's security context that passes Pod Security `restricted` whatever its pod's is."""
    return {
        "runAsNonRoot": True,
        "runAsUser": UNPRIVILEGED_UID,
        "runAsGroup": UNPRIVILEGED_UID,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def add_named(parent: Object, field: str, *items: Object) -> None:
    """Append to a list of named things, leaving alone any that is there."""
    present = parent.setdefault(field, [])
    present += [item for item in items if all(item["name"] != other["name"] for other in present)]


def from_annotation(variable: str, annotation: str) -> Object:
    return {
        "name": variable,
        "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}},
    }


def wire_pod(spec: Object, cache_name: str, wiring: Wiring, operator_image: str) -> None:
    add_named(
        spec,
        "volumes",
        {"name": _SOCKETS_VOLUME, "persistentVolumeClaim": {"claimName": claim_name(cache_name)}},
        {"name": _PACKAGES_VOLUME, "emptyDir": {}},
    )
    first = spec["containers"][0].get("resources", {})
    copier = {
        "name": INIT_CONTAINER,
        "image": operator_image,
        "command": ["cp", "-R", f"{_PACKAGES_IN_IMAGE}/.", _PACKAGES_PATH],
        "volumeMounts": [{"name": _PACKAGES_VOLUME, "mountPath": _PACKAGES_PATH}],
        # The first container's own, which leaves the pod's total, its QoS class and its quota as they were.
        "resources": {
            kind: {name: amount for name, amount in first[kind].items() if name in ("cpu", "memory")}
            for kind in ("requests", "limits")
            if kind in first
        },
        "securityContext": {**restricted(), "readOnlyRootFilesystem": True},
    }
    add_named(spec, "initContainers", copier)
    if wiring is Wiring.GPU_AND_NAMESPACES:
        spec |= {"hostIPC": True, "hostPID": True}


def wire_container(container: Object, *, owns_sockets: bool) -> None:
    mounts = container.setdefault("volumeMounts", [])
    if any(mount["name"] == _PACKAGES_VOLUME for mount in mounts):
        return
    mounts += [
        {"name": _SOCKETS_VOLUME, "mountPath": _SOCKETS_PATH, "readOnly": not owns_sockets},
        # Engines write here too. The kubelet gives the folder its parent's mode, which lets any uid in.
        {"name": _SOCKETS_VOLUME, "mountPath": _CACHES_PATH, "subPath": "caches"},
        {"name": _PACKAGES_VOLUME, "mountPath": _PACKAGES_PATH, "readOnly": True},
    ]
    add_named(
        container,
        "env",
        from_annotation(_REPLICA_VARIABLE, REPLICA_ANNOTATION),
        # Replicas on one node share the volume, so each has a folder in it.
        {"name": SOCKET_DIR_VARIABLE, "value": f"{_SOCKETS_PATH}/$({_REPLICA_VARIABLE})"},
        {"name": CACHE_DIR_VARIABLE, "value": _CACHES_PATH},
    )
    _prepend_python_path(container, f"{_PACKAGES_PATH}/hook")


def _prepend_python_path(container: Object, folder: str) -> None:
    # A reference to a variable that envFrom turns out not to set stays as text, which names no folder.
    rest = ":$(PYTHONPATH)" if container.get("envFrom") else ""
    for variable in container["env"]:
        if variable["name"] == "PYTHONPATH":
            # Renamed and then referred to, which works for a valueFrom as well as for a value.
            variable["name"] = "WEIGHTCACHE_OWN_PYTHONPATH"
            rest = f":$({variable['name']})"
    container["env"].append({"name": "PYTHONPATH", "value": folder + rest})
