"""The routes by which a daemon and its engines get the same GPUs."""

from weightcache_operator.api import names
from weightcache_operator.api.core import Container, PodSpec
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata, ranked
from weightcache_operator.pods.parts import add_named, from_annotation

VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"
_API = "resource.k8s.io/v1"
_CLAIM_IN_POD = "weightcache-gpus"


def claim_name(cache_name: str, index: int, node_rank: int = 0) -> str:
    return ranked(f"{cache_name}-gpus-{index}", node_rank)


def template_name(cache_name: str, count: int) -> str:
    """A template cannot be changed, so each count has its own."""
    return f"{cache_name}-gpus-x{count}"


def claim(cache: WeightCache, name: str, device_class: str) -> Object:
    metadata = owned_metadata(cache, name, names.GPUS_ROLE)
    spec = _devices(cache, device_class)
    return {"apiVersion": _API, "kind": "ResourceClaim", "metadata": metadata, "spec": spec}


def template(cache: WeightCache, device_class: str) -> Object:
    metadata = owned_metadata(cache, template_name(cache.metadata.name, cache.spec.gpus), names.GPUS_ROLE)
    spec = {"spec": _devices(cache, device_class)}
    return {"apiVersion": _API, "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec}


def _devices(cache: WeightCache, device_class: str) -> Object:
    exactly = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": cache.spec.gpus}
    return {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}


def count_of(body: Object) -> int:
    return sum(
        each.get("exactly", {}).get("count", 0) for each in body["spec"]["devices"].get("requests", ())
    )


def claimed_by(spec: PodSpec) -> str | None:
    claims = spec.get("resourceClaims", ())
    return next((each.get("resourceClaimName") for each in claims if each["name"] == _CLAIM_IN_POD), None)


def use_claim(spec: PodSpec, containers: list[Container], **source: str) -> None:
    add_named(spec.setdefault("resourceClaims", []), {"name": _CLAIM_IN_POD, **source})
    for container in containers:
        add_named(container.setdefault("resources", {}).setdefault("claims", []), {"name": _CLAIM_IN_POD})


def reserve(container: Container, count: int) -> None:
    container.setdefault("resources", {}).setdefault("limits", {})[names.GPU_RESOURCE] = str(count)


def use_reserved(container: Container) -> None:
    """The keeper's container holds the reservation, and this one is given the same GPUs by UUID."""
    others = [variable for variable in container.get("env", ()) if variable["name"] != VISIBLE_GPUS]
    container["env"] = [*others, from_annotation(VISIBLE_GPUS, names.GPUS_ANNOTATION)]


def asks_for_gpus(container: Container) -> bool:
    return any(names.GPU_RESOURCE in amounts for amounts in _amounts(container))


def requested_by(container: Container) -> int:
    return max(int(amounts.get(names.GPU_RESOURCE, 0)) for amounts in _amounts(container))


def drop_request(container: Container) -> None:
    for amounts in _amounts(container):
        amounts.pop(names.GPU_RESOURCE, None)


def _amounts(container: Container) -> list[Object]:
    return [container.get("resources", {}).get(kind, {}) for kind in ("limits", "requests")]
