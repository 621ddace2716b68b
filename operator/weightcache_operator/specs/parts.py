"""Small edits to a pod's spec, each of which changes nothing the second time."""

import copy

from weightcache_operator.api.names import Object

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


def add_named(parent: Object, field: str, *items: Object) -> None:
    """Append to a list of named things, leaving alone any that is there."""
    taken = {other.get("name") for other in parent.get(field, ())}
    add_once(parent, field, *(item for item in items if item["name"] not in taken))


def add_once(parent: Object, field: str, *items: Object) -> None:
    for item in items:
        if item not in parent.setdefault(field, []):
            parent[field].append(copy.deepcopy(item))


def give_home(pod: Object, container: Object) -> None:
    """The uid has no entry in the image's passwd file, and torch asks for a user name."""
    add_named(pod, "volumes", {"name": "weightcache-home", "emptyDir": {}})
    add_once(container, "volumeMounts", {"name": "weightcache-home", "mountPath": _HOME})
    add_named(container, "env", {"name": "HOME", "value": _HOME}, {"name": "USER", "value": "weightcache"})


def shared_memory_mount(container: Object) -> Object | None:
    mounts = container.get("volumeMounts", ())
    return next((each for each in mounts if each.get("mountPath", "").rstrip("/") == SHARED_MEMORY), None)


def restart_policy(pod: Object, container: Object) -> str:
    """As our `--restart` flags spell it."""
    return _RESTARTS.get(container.get("restartPolicy") or pod.get("restartPolicy", ""), "always")


def literal(text: str) -> str:
    """For an argument or a variable, in which the kubelet expands $(NAME)."""
    return text.replace("$", "$$")


def annotation_field(annotation: str) -> Object:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}


def from_annotation(variable: str, annotation: str) -> Object:
    return {"name": variable, "valueFrom": annotation_field(annotation)}


def resources_like_first(spec: Object) -> Object:
    """For an init container. These leave the pod's total, its QoS class and its quota as they were."""
    first = spec["containers"][0].get("resources", {})
    return {
        kind: {name: amount for name, amount in first[kind].items() if name in ("cpu", "memory")}
        for kind in ("requests", "limits")
        if kind in first
    }


def helper(spec: Object, name: str, image: str, command: list[str], mount: Object) -> Object:
    """An init container of ours."""
    return {
        "name": name,
        "image": image,
        "command": command,
        "volumeMounts": [mount],
        "resources": resources_like_first(spec),
        "securityContext": {**restricted(), "readOnlyRootFilesystem": True},
    }
