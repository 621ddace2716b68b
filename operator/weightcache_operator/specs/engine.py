"""What admission adds to an engine pod. It is the same for every replica: only the operator binds."""

from weightcache.protocol.sockets import TIMEOUT_VARIABLE
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.specs.wiring import Wiring, add_named, from_annotation, wire_container, wire_pod

_ATTACH_SECONDS = 3600  # an engine may start long before its keeper listens
_VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"


def inject(pod: Object, wiring: Wiring, operator_image: str) -> None:
    """Change the pod in place. Doing it twice changes nothing more."""
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"][names.ROLE_LABEL] = names.ENGINE_ROLE
    metadata.setdefault("annotations", {})[names.WIRING_ANNOTATION] = wiring.value
    add_named(spec, "schedulingGates", {"name": names.SCHEDULING_GATE})
    _add_once(spec, "readinessGates", {"conditionType": names.READINESS_GATE})
    wire_pod(spec, metadata["labels"][names.CACHE_LABEL], wiring, operator_image)
    for container in spec["containers"]:
        wire_container(container, owns_sockets=False)
        add_named(container, "env", {"name": TIMEOUT_VARIABLE, "value": str(_ATTACH_SECONDS)})
    if wiring is not Wiring.HOST_MEMORY:
        _share_gpus(spec)


def gpu_warnings(pod: Object, wiring: Wiring) -> list[str]:
    """What `inject` will take away from the pod, for its author to read."""
    return [
        f"removed {names.GPU_RESOURCE} from container {container['name']}: it shares its WeightCache's GPU"
        for container in pod["spec"]["containers"]
        if wiring is not Wiring.HOST_MEMORY
        and names.GPU_RESOURCE in container.get("resources", {}).get("limits", {})
    ]


def _share_gpus(spec: Object) -> None:
    """The daemon holds the reservation, and the engine is given the same GPUs by UUID."""
    _add_once(spec, "tolerations", names.GPU_TOLERATION)
    for container in spec["containers"]:
        container["env"] = [variable for variable in container["env"] if variable["name"] != _VISIBLE_GPUS]
        container["env"].append(from_annotation(_VISIBLE_GPUS, names.GPUS_ANNOTATION))
        for kind in ("limits", "requests"):
            container.get("resources", {}).get(kind, {}).pop(names.GPU_RESOURCE, None)


def _add_once(spec: Object, field: str, item: Object) -> None:
    if item not in spec.setdefault(field, []):
        spec[field].append(dict(item))
