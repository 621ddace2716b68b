"""Brings our packages into somebody else's image. deploy/image lays them out."""

from weightcache_operator.api.names import Object
from weightcache_operator.specs.gpus import VISIBLE_GPUS
from weightcache_operator.specs.parts import add_named, add_once, helper

COPIER = "weightcache-packages"
_PATH = "/weightcache"
_MOUNT = {"name": "weightcache-packages", "mountPath": _PATH}
_IN_IMAGE = "/opt/weightcache"
_SAVED_PATH_VARIABLE = "WEIGHTCACHE_IMAGE_PYTHONPATH"
_SAVE_PATH = "import os, sys; open(sys.argv[1], 'wb').write(os.environb.get(b'PYTHONPATH', b''))"


def add_copier(spec: Object, operator_image: str, *, for_keeper: bool) -> None:
    sources = [f"{_IN_IMAGE}/packages/.", *[f"{_IN_IMAGE}/hub"] * for_keeper]
    add_named(spec, "volumes", {"name": _MOUNT["name"], "emptyDir": {}})
    add_named(
        spec, "initContainers", helper(spec, COPIER, operator_image, ["cp", "-R", *sources, _PATH], _MOUNT)
    )


def supply(spec: Object, container: Object, engine_image: str | None) -> None:
    """Put our hook on the container's PYTHONPATH, and keep what that would otherwise have held."""
    add_once(container, "volumeMounts", {**_MOUNT, "readOnly": True})
    own = [variable for variable in container.setdefault("env", []) if variable["name"] == "PYTHONPATH"]
    rest = ""
    if own:
        for variable in own:  # renamed and then referred to, which works for a valueFrom too
            variable["name"] = "WEIGHTCACHE_OWN_PYTHONPATH"
        rest = ":$(WEIGHTCACHE_OWN_PYTHONPATH)"
    elif engine_image and runs_image(container, engine_image):
        _save_image_path(spec, container)
    elif container.get("envFrom"):
        rest = ":$(PYTHONPATH)"  # if that is not set it stays as text, which names no folder
    container["env"].append({"name": "PYTHONPATH", "value": f"{_PATH}/hook{rest}"})


def _save_image_path(spec: Object, container: Object) -> None:
    """Only a run of the image shows its PYTHONPATH, and only the engine's is known to have python3."""
    name = f"weightcache-path-{len(spec['initContainers'])}"
    command = ["python3", "-I", "-S", "-c", _SAVE_PATH, f"{_PATH}/{name}"]
    reader = helper(spec, name, container["image"], command, _MOUNT)
    del reader["securityContext"]  # its Python may be for its own user alone
    alike = ("envFrom", "imagePullPolicy", "securityContext")
    reader |= {field: container[field] for field in alike if field in container}
    path = [variable for variable in container["env"] if variable["name"] == "PATH" and "value" in variable]
    reader["env"] = [*path, {"name": VISIBLE_GPUS, "value": "void"}]
    add_named(spec, "initContainers", reader)
    container["env"].append({"name": _SAVED_PATH_VARIABLE, "value": command[-1]})


def runs_image(container: Object, image: str) -> bool:
    """At any tag."""
    return _repository(container.get("image", "")) == _repository(image)


def _repository(image: str) -> str:
    registry, _, name = image.partition("@")[0].rpartition("/")
    return f"{registry}/{name.partition(':')[0]}"
