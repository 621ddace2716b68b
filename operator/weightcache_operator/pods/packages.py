"""Brings our packages into somebody else's image. deploy/image lays them out."""

import json
import re
from contextlib import suppress
from typing import NamedTuple, cast

from weightcache_operator.api.core import Container, PodBody, PodSpec, Volume, VolumeMount
from weightcache_operator.pods.gpus import VISIBLE_GPUS
from weightcache_operator.pods.parts import add_mounts, add_named, add_volumes, helper, literal, picked

VOLUME = "weightcache-packages"
_VERSION = re.compile(r"3\.\d{1,2}")
_PATH = "/weightcache"
MOUNT = VolumeMount(name=VOLUME, mountPath=_PATH)
_IN_IMAGE = "/opt/weightcache"
# Where the packages are in an image volume.
MOUNTED = f"{_PATH}{_IN_IMAGE}/packages"
_READER_PREFIX = "weightcache-path-"
_SAVED_MOUNT = VolumeMount(name="weightcache-paths", mountPath="/weightcache-paths")
_SAVED_PATH_VARIABLE = "WEIGHTCACHE_IMAGE_PYTHONPATH"
_USUAL_PATH_VARIABLE = "WEIGHTCACHE_USUAL_PYTHONPATH"
# The kubelet fills this in from an `envFrom`, and otherwise leaves it as text, which names no folder.
_GIVEN_PATH = "$(PYTHONPATH)"
# For its own pod, and through the pod's status for the operator, which wants only the image's own.
_SAVE_PATH = (
    "import json, os, sys; _, given, file, message = sys.argv; path = os.environ.get('PYTHONPATH', '');"
    " open(file, 'wb').write(os.fsencode(path));"
    " open(message, 'w').write(json.dumps([None if path == given else path, '%d.%d' % sys.version_info[:2]]))"
)
_MESSAGE_FILE = "/dev/termination-log"


class Reported(NamedTuple):
    """Of an image's python3."""

    path: str | None = None
    version: str | None = None


def add_copier(spec: PodSpec, operator_image: str, *, for_keeper: bool) -> None:
    """It copies the packages for every Python, as only the container itself knows which it runs."""
    sources = [f"{_IN_IMAGE}/packages/.", *[f"{_IN_IMAGE}/hub"] * for_keeper]
    add_volumes(spec, Volume(name=VOLUME, emptyDir={}))
    add_named(
        spec.setdefault("initContainers", []),
        helper(spec, VOLUME, operator_image, ["cp", "-R", *sources, _PATH], MOUNT),
    )


def add_image_volume(spec: PodSpec, operator_image: str) -> None:
    """In place of the copier. The whole image, as a subPath needs a newer runtime."""
    add_volumes(spec, Volume(name=VOLUME, image={"reference": operator_image}))


def has_image_volume(spec: PodSpec) -> bool:
    return any(each["name"] == VOLUME and "image" in each for each in spec.get("volumes", ()))


def supply(
    spec: PodSpec, container: Container, engine_image: str | None, image_path: str | None = None
) -> None:
    """Put our hook on the container's PYTHONPATH, and keep what that would otherwise have held.

    `image_path` is the PYTHONPATH of `engine_image`, if a daemon pod has reported it.
    """
    add_mounts(container, MOUNT | VolumeMount(readOnly=True))
    own = [variable for variable in container.setdefault("env", []) if variable["name"] == "PYTHONPATH"]
    rest = ""
    if own:
        for variable in own:  # renamed and then referred to, which works for a valueFrom too
            variable["name"] = "WEIGHTCACHE_OWN_PYTHONPATH"
        rest = ":$(WEIGHTCACHE_OWN_PYTHONPATH)"
    elif image_path is not None and _has_daemons_image(container, engine_image):
        rest = image_path and f":{literal(image_path)}"
        if container.get("envFrom"):
            rest = f":{_GIVEN_PATH}"
            container["env"].append({"name": _USUAL_PATH_VARIABLE, "value": literal(image_path)})
    elif engine_image and runs_image(container, engine_image):
        _save_image_path(spec, container)
    elif container.get("envFrom"):
        rest = f":{_GIVEN_PATH}"
    root = MOUNTED if has_image_volume(spec) else _PATH
    container["env"].append({"name": "PYTHONPATH", "value": f"{root}/hook{rest}"})


def _has_daemons_image(container: Container, engine_image: str | None) -> bool:
    image = container.get("image", "")
    may_be_newer = container.get("imagePullPolicy") == "Always" and "@" not in image
    return image == engine_image and not may_be_newer


def _save_image_path(spec: PodSpec, container: Container) -> None:
    """Only a run of the image shows its PYTHONPATH, and only the engine's is known to have python3."""
    name = f"{_READER_PREFIX}{len(spec.get('initContainers', ()))}"
    file = f"{_SAVED_MOUNT['mountPath']}/{name}"
    command = ["python3", "-I", "-S", "-c", _SAVE_PATH, _GIVEN_PATH, file, _MESSAGE_FILE]
    reader = helper(spec, name, container["image"], command, _SAVED_MOUNT)
    del reader["securityContext"]  # its Python may be for its own user alone
    reader |= cast(Container, picked(container, ("envFrom", "imagePullPolicy", "securityContext")))
    path = [variable for variable in container["env"] if variable["name"] == "PATH" and "value" in variable]
    reader["env"] = [*path, {"name": VISIBLE_GPUS, "value": "void"}]
    add_volumes(spec, Volume(name=_SAVED_MOUNT["name"], emptyDir={}))
    add_named(spec.setdefault("initContainers", []), reader)
    add_mounts(container, _SAVED_MOUNT | VolumeMount(readOnly=True))
    container["env"].append({"name": _SAVED_PATH_VARIABLE, "value": file})


def reported(daemon_pod: PodBody) -> Reported:
    """Nothing until its init container has said, or if the kubelet cut that short."""
    for status in daemon_pod.get("status", {}).get("initContainerStatuses", ()):
        if status["name"].startswith(_READER_PREFIX):
            return _parse_report(status.get("state", {}).get("terminated", {}).get("message", ""))
    return Reported()


def _parse_report(message: str) -> Reported:
    with suppress(ValueError, RecursionError):
        match json.loads(message):
            case [path, version]:
                is_path = isinstance(path, str) and path.isprintable()
                is_version = isinstance(version, str) and _VERSION.fullmatch(version)
                return Reported(path if is_path else None, version if is_version else None)
    return Reported()


def runs_image(container: Container, image: str) -> bool:
    """At any tag."""
    return _repository(container.get("image", "")) == _repository(image)


def _repository(image: str) -> str:
    registry, _, name = image.partition("@")[0].rpartition("/")
    return f"{registry}/{name.partition(':')[0]}"
