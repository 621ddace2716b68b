"""Reads parts of a pod's spec, and makes small edits that change nothing the second time."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from weightcache_operator.api.core import Container, EnvVar, PodSpec, Volume, VolumeMount
from weightcache_operator.api.names import Object, ReadOnly

ItemT = TypeVar("ItemT", bound=Mapping[str, Any])
UNPRIVILEGED_UID = 65532
SHARED_MEMORY = "/dev/shm"
_RESTARTS = {"Always": "always", "OnFailure": "on-failure", "Never": "never"}
_HOME = "/var/cache/weightcache"


class UnwirableError(Exception):
    """The message tells the pod's author what to change."""


def restricted(uid: int = UNPRIVILEGED_UID) -> Object:
    """A container's security context that, but for root, passes Pod Security `restricted` in any pod."""
    return {
        "runAsNonRoot": uid != 0,
        "runAsUser": uid,
        "runAsGroup": uid,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def add_named(present: list[ItemT], *items: ItemT) -> None:
    """Append to a list of named things, leaving alone any that is there."""
    taken = {other.get("name") for other in present}
    add_once(present, *(item for item in items if item["name"] not in taken))


def add_once(present: list[ItemT], *items: ItemT) -> None:
    for item in items:
        if item not in present:
            present.append(to_jsonable_python(item))  # a quicker deep copy, as pods wait for admission


def add_variables(container: Container, *variables: EnvVar) -> None:
    add_named(container.setdefault("env", []), *variables)


def add_mounts(container: Container, *mounts: VolumeMount) -> None:
    add_once(container.setdefault("volumeMounts", []), *mounts)


def add_volumes(pod: PodSpec, *volumes: Volume) -> None:
    add_named(pod.setdefault("volumes", []), *volumes)


def mount_volume(pod: PodSpec, container: Container, volume: Volume, path: str) -> None:
    add_volumes(pod, volume)
    add_mounts(container, VolumeMount(name=volume["name"], mountPath=path))


def containers_of(pod: PodSpec) -> list[Container]:
    """With the init containers, which come first."""
    return [*pod.get("initContainers", ()), *pod["containers"]]


def claim_of(volume: ReadOnly) -> str | None:
    """The schema lets any value into a podTemplate's volume."""
    source = volume.get("persistentVolumeClaim")
    return source.get("claimName") if isinstance(source, dict) else None


def picked(part: ReadOnly, fields: Collection[str]) -> Object:
    return {field: value for field, value in part.items() if field in fields}


def give_home(pod: PodSpec, container: Container) -> None:
    """The uid has no entry in the image's passwd file, and torch asks for a user name."""
    is_root = container.get("securityContext", {}).get("runAsUser") == 0
    if is_root and any(f"{at['mountPath']}/".startswith("/root/") for at in container["volumeMounts"]):
        return  # or a claim at /root/.cache would go unused
    mount_volume(pod, container, Volume(name="weightcache-home", emptyDir={}), _HOME)
    add_variables(container, EnvVar(name="HOME", value=_HOME), EnvVar(name="USER", value="weightcache"))


def shared_memory_mount(container: Container) -> VolumeMount | None:
    mounts = container.get("volumeMounts", ())
    return next((each for each in mounts if each.get("mountPath", "").rstrip("/") == SHARED_MEMORY), None)


def mount_of(container: Container, path: str) -> VolumeMount | None:
    """The innermost that holds the path."""
    mounts = sorted(container.get("volumeMounts", ()), key=lambda each: -len(each.get("mountPath", "")))
    roots = ((each, each.get("mountPath", "").rstrip("/")) for each in mounts)
    return next((each for each, root in roots if f"{path}/".startswith(f"{root}/")), None)


def restart_policy(pod: PodSpec, container: Container) -> str:
    """As our `--restart` flags spell it."""
    return _RESTARTS.get(container.get("restartPolicy") or pod.get("restartPolicy", ""), "always")


def literal(text: str) -> str:
    """For an argument or a variable, in which the kubelet expands $(NAME)."""
    return text.replace("$", "$$")


def annotation_field(annotation: str) -> Object:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}


def from_annotation(variable: str, annotation: str) -> EnvVar:
    return {"name": variable, "valueFrom": annotation_field(annotation)}


def host_resources(container: Container) -> Object:
    given = container.get("resources", {})
    return {kind: picked(given[kind], ("cpu", "memory")) for kind in ("requests", "limits") if kind in given}


def helper(spec: PodSpec, name: str, image: str, command: list[str], mount: VolumeMount) -> Container:
    """An init container of ours. It leaves the pod's total, its QoS class and its quota as they were."""
    return {
        "name": name,
        "image": image,
        "command": command,
        "volumeMounts": [mount],
        "resources": host_resources(spec["containers"][0]),
        "securityContext": {**restricted(), "readOnlyRootFilesystem": True},
    }
